"""operations.csv: what a comparison measured at each operation."""

from __future__ import annotations

import csv
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault.errors import UsageError
from firstfault.files import read_lines
from firstfault.observations.divergence import Comparison

FILE_NAME = "operations.csv"
_MOST_ROWS = 1_000_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    op: str
    module: str
    node: str
    dtype: str
    shape: str
    ran_on: str
    floor: float
    own_error: float | None  # None where the reference has no such tensor.
    inherited_error: float | None
    own_nmse: float | None
    inherited_nmse: float | None
    largest_error: float | None  # This and the next three are of the inherited error.
    where: str
    nans: int | None
    infinities: int | None
    blamed: int


class Point(NamedTuple):
    """What a chart needs of a row."""

    op: str
    floor: float
    own_error: float | None
    inherited_error: float | None
    blamed: int


def rows_of(comparison: Comparison) -> list[Row]:
    blamed = {fault.position for fault in comparison.faults}
    rows = []
    for position, measured in enumerate(comparison.operations):
        operation, own, inherited = measured.operation, measured.own, measured.inherited
        shown = inherited or own
        rows.append(
            Row(
                op=operation.name,
                module=operation.module or "",
                node=operation.node or "",
                dtype=operation.dtype,
                shape=str(list(operation.shape)),
                ran_on=operation.ran_on,
                floor=measured.floor,
                own_error=own.error if own else None,
                inherited_error=inherited.error if inherited else None,
                own_nmse=own.nmse if own else None,
                inherited_nmse=inherited.nmse if inherited else None,
                largest_error=shown.largest if shown else None,
                where=str(list(shown.where)) if shown else "",
                nans=shown.nans if shown else None,
                infinities=shown.infinities if shown else None,
                blamed=int(position in blamed),
            )
        )
    return rows


def write_rows(folder: Path, rows: Sequence[Row]) -> None:
    with (folder / FILE_NAME).open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows([Row._fields, *(map(_cell, row) for row in rows)])


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # A name from a model file must not run in a spreadsheet.
    return f"{value:.4g}" if isinstance(value, float) else value


def read_points(folder: Path) -> list[Point]:
    """Nothing if the file is missing or is not as we wrote it: a report reads without it."""
    try:
        return [
            Point(
                row["op"],
                _error(row["floor"]) or 0.0,
                _error(row["own_error"]),
                _error(row["inherited_error"]),
                int(row["blamed"]),
            )
            for row in itertools.islice(csv.DictReader(read_lines(folder / FILE_NAME)), _MOST_ROWS)
        ]
    except (UsageError, ValueError, TypeError, KeyError, csv.Error):
        return []


def _error(text: str) -> float | None:
    if not text:
        return None
    return value if (value := float(text)) >= 0 else math.inf
