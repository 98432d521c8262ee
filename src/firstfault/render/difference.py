"""The last line of a diff, and its two loss curves as text."""

from __future__ import annotations

import math
from collections.abc import Mapping

from firstfault.findings import Severity
from firstfault.findings.report import Report
from firstfault.rules import words
from firstfault.storage.loss_pairs import Points

_COLUMNS, _ROWS = 72, 8
_MARKS = {(True, False): "-", (False, True): "+", (True, True): "=", (False, False): " "}


def summary(report: Report) -> str:
    if not report.outcome.complete:
        return f"nothing was compared: {'; '.join(report.watched.gaps)}."
    if not report.findings:
        return str(report.environment.get("verdict"))
    first = report.findings[0]
    if first.severity is Severity.NOTE:
        return f"the runs differ by rounding alone, from update {first.step} on."
    span = first.evidence.get("span")
    if isinstance(span, list | tuple) and len(set(span)) == 2:
        return f"the runs part between updates {span[0]} and {span[1]}."
    return f"the runs part at update {first.step}."


def marks(report: Report) -> dict[int, str]:
    return {f.step: f"{f.rule} at step {f.step}" for f in report.findings if f.step is not None}


def chart_lines(curves: Mapping[str, Points], report: Report) -> list[str]:
    points = [point for curve in curves.values() for point in curve]
    if len({step for step, _ in points}) < 2:
        return []
    last, losses = max(step for step, _ in points), [loss for _, loss in points]
    low, high, width = min(losses), max(losses), min(_COLUMNS, last + 1)

    def column(step: int) -> int:
        return min(step, last) * width // (last + 1)

    def cell(step: int, loss: float) -> tuple[int, int]:
        share = (loss / 2 - low / 2) / (high / 2 - low / 2) if high > low else 0.5
        return column(step), math.floor(share * (_ROWS - 1) + 0.5)

    cells = [{cell(*point) for point in curve} for curve in curves.values()]
    labels = {0: words.number(low), _ROWS - 1: words.number(high)}
    lines = [f"{'loss':>9}   - before   + after   = both"]
    for row in reversed(range(_ROWS)):
        drawn = (_MARKS[(x, row) in cells[0], (x, row) in cells[1]] for x in range(width))
        lines.append(f"{labels.get(row, ''):>9} | {''.join(drawn)}".rstrip())
    lines.append(f"{'update':>9}   0{last:>{max(width - 1, 2)}}")
    return lines + [f"{'':>12}{' ' * column(step)}^ {step}" for step in list(marks(report))[:1]]
