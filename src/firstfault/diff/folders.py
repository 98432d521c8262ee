"""Read the folder of a stored run: its report, fingerprints and metrics."""

from __future__ import annotations

import csv
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from firstfault.diff import parting
from firstfault.errors import UsageError
from firstfault.files import read_lines
from firstfault.findings.report import Report
from firstfault.launch.redaction import redact_stored
from firstfault.launch.unfinished import read_latest
from firstfault.storage import fingerprints
from firstfault.storage.fingerprints import Fingerprints

COLUMNS = ("learning_rate", "loss", "gradient_norm")  # In the order in which they can differ.
Series = dict[str, Sequence[float]]  # By column, a number for each step. NaN where there is none.


@dataclass
class Stored:
    report: Report
    ranks: dict[int, Fingerprints]
    metrics: dict[int, dict[int, Series]]  # By rank and optimizer.

    @property
    def command(self) -> list[str]:
        return list(map(str, self.report.environment.get("command") or ()))

    def facts(self, rank: int) -> dict[str, Any]:
        around = self.report.environment
        devices = around.get("devices") or ()
        names = sorted({str(one.get("name")) for one in devices if isinstance(one, dict)})
        known = {"python": around.get("python"), "hardware": ", ".join(names)}
        own = self.ranks[rank].facts if rank in self.ranks else {}
        return {**known, "packages": around.get("libraries"), **own}


def load(path: Path) -> Stored:
    report, folder = redact_stored(read_latest(path)), path if path.is_dir() else path.parent
    if report.command != "run":
        raise UsageError(f"{path} holds a report of `{report.command}`, and not of `run`")
    ranks: dict[int, Fingerprints] = {}
    for one in map(fingerprints.read, fingerprints.files_in(folder)):
        rank = number if isinstance(number := one.facts.get("rank"), int) else 0
        ranks[rank] = ranks[rank].followed_by(one) if rank in ranks else one
    names = {rank: f"metrics{f'-{rank + 1}' * bool(rank)}.csv" for rank in ranks or range(1)}
    metrics = {}
    for rank, name in names.items():
        metrics[rank], lines = _metrics(folder / name)
        if rank in ranks:
            ranks[rank] = parting.joined(ranks[rank], lines)
    if not any(metrics.values()) and not any(one.rows for one in ranks.values()):
        raise UsageError(f"{path} holds no update to compare: it has no metrics or fingerprints")
    return Stored(report, ranks, metrics)


def _metrics(file: Path) -> tuple[dict[int, Series], dict[int, tuple[int, int]]]:
    """With `parting.successions`, by which they are joined."""
    found: dict[int, Any] = defaultdict(lambda: {name: array("d") for name in COLUMNS})
    rows, order = csv.DictReader(read_lines(file) if file.is_file() else ()), array("q")
    try:
        for row in rows:
            if row.get("step") and row.get("gradient_norm") is not None:  # Not cut short.
                series = found[number := int(float(row.get("optimizer") or 0))]
                if int(float(row["step"])) == len(series["loss"]):
                    order.append(number)
                    for name in COLUMNS:
                        series[name].append(float(row.get(name) or math.nan))
    except (ValueError, OverflowError, csv.Error) as error:
        raise UsageError(f"{file}, line {rows.line_num}: {error}") from None
    lines = parting.successions(order)
    for number in (number for number, (line, _) in lines.items() if line != number):
        for name, numbers in found.pop(number).items():
            found[lines[number][0]][name] += numbers
    return dict(found), lines
