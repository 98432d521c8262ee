"""Own and inherited error along the graph, as text and as a chart for the page."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from firstfault.findings.report import Report
from firstfault.render import chart as charts
from firstfault.storage.operation_table import Point, Row

_COLUMNS, _PAGE_COLUMNS = 72, 400
_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", ".:-=+*#@"
_LABEL = 11

Rows = Sequence[Row | Point]


def summary(report: Report) -> str:
    facts = report.environment.get("comparison")
    return str(facts.get("summary", "")) if isinstance(facts, Mapping) else ""


def chart_lines(rows: Rows, encoding: str | None) -> list[str]:
    """Each column is the worst of its operations, on a logarithmic scale."""
    series = _series(rows, _COLUMNS)
    if not any(error is not None for errors in series.values() for error in errors):
        return []
    bars = _BARS if "utf" in (encoding or "").lower() else _PLAIN_BARS
    low, high = _range(rows)

    def bar(error: float | None) -> str:
        if error is None or math.isinf(error):
            return " " if error is None else "!"
        share = math.log(min(max(error, low), high) / low) / math.log(high / low)
        return bars[round(share * (len(bars) - 1))]

    scale = f"{bars[0]} {low:.0e} to {bars[-1]} {high:.0e}"
    is_broken = any(math.inf in errors for errors in series.values())
    lines = [
        f"relative error along {len(rows):,} operations: {scale}" + ", ! not finite" * is_broken
    ]
    for name, errors in series.items():
        if known := [error for error in errors if error is not None]:
            lines.append(f"{name:<{_LABEL}}{''.join(map(bar, errors))}  up to {max(known):.2g}")
    if blamed := next(((n, row) for n, row in enumerate(rows) if row.blamed), None):
        column = blamed[0] * len(series["own"]) // len(rows)
        lines.append(f"{'':<{_LABEL + column}}^ {blamed[1].op}")
    return lines


def page_chart(rows: Rows) -> charts.Chart | None:
    """What is not finite is drawn at the top, and what is exact at the bottom."""
    series = _series(rows, _PAGE_COLUMNS)
    if not rows:
        return None
    (low, high), step = _range(rows), len(rows) / len(series["own"])
    points = {
        name: [(n * step, min(max(e, low), high)) for n, e in enumerate(errors) if e is not None]
        for name, errors in series.items()
    }
    blamed = [(n, row.op) for n, row in enumerate(rows) if row.blamed]
    marks = {n: "" if place else op for place, (n, op) in enumerate(blamed)}
    return charts.chart("Relative error at each operation", "op", points, marks, logarithmic=True)


def _series(rows: Rows, most: int) -> dict[str, list[float | None]]:
    width = min(most, len(rows))
    series: dict[str, list[float | None]] = {"own": [None] * width, "inherited": [None] * width}
    for n, row in enumerate(rows):
        column = n * width // len(rows)
        for errors, error in zip(
            series.values(), (row.own_error, row.inherited_error), strict=True
        ):
            if error is not None:
                errors[column] = max(errors[column] or 0.0, error)
    return series


def _range(rows: Rows) -> tuple[float, float]:
    """Powers of ten, from below the rounding floor to above the worst error."""
    floor = min(max(1e-16, *(row.floor for row in rows)), 1.0)
    errors = [e for row in rows for e in (row.own_error, row.inherited_error) if e]
    low = 10.0 ** math.floor(math.log10(floor / 2))
    worst = min(max([*errors, 1000 * low]), 10.0)
    return low, 10.0 ** math.ceil(math.log10(worst) - 1e-9)
