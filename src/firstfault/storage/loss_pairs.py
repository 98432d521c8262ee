"""losses.csv: the loss curves of a diff's two runs, at the resolution of a chart."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from firstfault.errors import UsageError
from firstfault.files import read_lines
from firstfault.storage.curves import Curve

NAME, SIDES = "losses.csv", ("before", "after")
Points = Sequence[tuple[int, float]]


def write(folder: Path, curves: Iterable[Points]) -> None:
    with (folder / NAME).open("x") as file:
        file.write("run,step,loss\n")
        for side, points in zip(SIDES, curves, strict=True):
            curve = Curve(side)
            for step, loss in points:
                curve.add(step, [("loss", loss)])
            file.writelines(f"{side},{step},{loss:.7g}\n" for step, loss in curve.points("loss"))


def read(folder: Path) -> dict[str, Points]:
    file = folder / NAME
    rows = list(csv.DictReader(read_lines(file))) if file.is_file() else []
    try:
        return {
            s: [(int(r["step"]), float(r["loss"])) for r in rows if r["run"] == s] for s in SIDES
        }
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{file} is not a table of two runs' losses: {error}") from None
