"""Read metrics.csv back, at the resolution of a chart, however long the run was."""

from __future__ import annotations

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from firstfault.errors import UsageError
from firstfault.files import read_lines
from firstfault.storage.metrics import BEFORE_CLIPPING

COLUMNS = ("loss", "running_average", "gradient_norm")
_MOST_BUCKETS = 512
_MOST_CURVES = 256


@dataclass
class Bucket:
    """Some steps in a row. Their extremes are kept, so that a spike survives."""

    step: int
    last_step: int
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    bad_step: int | None = None  # The first with a value that is not finite.

    def absorb(self, other: Bucket) -> Bucket:
        self.last_step = other.last_step
        self.bad_step = other.bad_step if self.bad_step is None else self.bad_step
        for column, (low, high) in other.extremes.items():
            own = self.extremes.get(column, (low, high))
            self.extremes[column] = min(own[0], low), max(own[1], high)
        return self


@dataclass
class Curve:
    """Of one optimizer."""

    optimizer: str
    buckets: list[Bucket] = field(default_factory=list)
    _width: int = 1
    _rows: int = 0

    def add(self, row: Bucket) -> None:
        if self._rows == _MOST_BUCKETS * self._width:
            pairs = zip(self.buckets[::2], self.buckets[1::2], strict=True)
            self.buckets, self._width = [a.absorb(b) for a, b in pairs], 2 * self._width
        if self._rows % self._width:
            self.buckets[-1].absorb(row)
        else:
            self.buckets.append(row)
        self._rows += 1


def read_curves(folder: Path) -> list[Curve]:
    """Empty where the run made no update. A row that a crash cut short is left out."""
    file = folder / "metrics.csv"
    if not file.is_file():
        return []
    curves: dict[str, Curve] = {}
    rows = csv.DictReader(read_lines(file))
    try:
        if rows.fieldnames and not {"step", *COLUMNS} <= set(rows.fieldnames):
            raise UsageError(f"{file} lacks the columns that firstfault writes; move it away")
        for row in rows:
            row[BEFORE_CLIPPING] = row.get(BEFORE_CLIPPING) or ""  # Older files lack it.
            name, is_whole = row.get("optimizer") or "0", None not in (*row, *row.values())
            if is_whole and row["step"] and (name in curves or len(curves) < _MOST_CURVES):
                curves.setdefault(name, Curve(name)).add(_bucket(row))
    except (ValueError, OverflowError, csv.Error) as error:
        raise UsageError(f"{file}, line {rows.line_num}: {error}") from None
    return list(curves.values())


def _rounded(text: str) -> float:
    """Or a chart of a clipped norm would show nothing but its rounding error."""
    number = float(text)
    return float(f"{number:.4g}") if abs(number) < 1e308 else number


def _bucket(row: Mapping[str, str]) -> Bucket:
    step = int(float(row["step"]))
    numbers = {
        column: _rounded(row[column]) for column in (*COLUMNS, BEFORE_CLIPPING) if row[column]
    }
    finite = {column: (n, n) for column, n in numbers.items() if math.isfinite(n)}
    return Bucket(step, step, finite, step if len(finite) < len(numbers) else None)
