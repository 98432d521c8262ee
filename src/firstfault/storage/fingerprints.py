"""fingerprints.jsonl: what a run started from, and checksums of some of its updates.

The first line states the format. Each other is either facts about the run, or one update.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError
from firstfault.files import read_lines
from firstfault.findings.finding import optional, typed

FORMAT = 1
PATTERN = "fingerprints*.jsonl"
START = '{"firstfault_fingerprints":'
Settings = dict[str, Any]


@dataclass(slots=True)
class Row:
    """One update. A checksum is None where it could not be had."""

    optimizer: int  # Counted by their first updates.
    step: int
    start: int | None = None  # Of the weights before the first update.
    order: int | None = None  # Of the indices of the loader's batch.
    batch: int | None = None
    inputs: int | None = None  # Of the first tensor that a model was given.
    random: dict[str, int] = field(default_factory=dict)  # After the update, by generator.
    passes: int | None = None  # Backward passes so far.
    loss: float | None = None
    norm: float | None = None  # Of the gradients.
    gradients: int | None = None
    weights: int | None = None  # Of those that had a gradient, after the update.
    held: int | None = None  # Of all that the optimizer holds.
    settings: dict[str, Settings] | None = None  # By owner. Written only where they have changed.

    def has_weights_of(self, other: Row) -> bool:
        """An optimizer may or may not hold the frozen ones, and a gradient of 0 may be None."""
        return self.weights == other.weights or self.held == other.held

    def line(self) -> str:
        return _line({name: v for name in _NAMES if (v := getattr(self, name)) is not None})


_NAMES = [each.name for each in fields(Row)]


@dataclass
class Fingerprints:
    """Of one process."""

    facts: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    _settings: dict[int, dict[str, Settings]] = field(default_factory=dict)

    def followed_by(self, other: Fingerprints) -> Fingerprints:
        """Another process's optimizers are numbered on from these."""
        taken = 1 + max((row.optimizer for row in self.rows), default=-1)
        later = [replace(row, optimizer=row.optimizer + taken) for row in other.rows]
        return Fingerprints(self.facts, self.rows + later)

    def add(self, lines: Iterable[str]) -> None:
        """Raises ValueError for a line that is whole and wrong."""
        for line in lines:
            try:
                data = json.loads(line)
            except ValueError:
                continue  # A kill or a full disk cut it short.
            if (facts := optional(data, "facts", dict)) is not None:
                self.facts |= facts
            elif "step" in data:
                row = _row(data)
                row.settings = self._settings[row.optimizer] = (
                    row.settings or self._settings.get(row.optimizer) or {}
                )
                self.rows.append(row)


def _row(data: Mapping[str, Any]) -> Row:
    row = Row(typed(data, "optimizer", int), typed(data, "step", int))
    for name in _NAMES[2:]:
        kind: Any = {"random": dict, "settings": dict}.get(name, int)
        if name in data:
            number = name in ("loss", "norm") and isinstance(data[name], float)
            setattr(row, name, data[name] if number else optional(data, name, kind))
    for owner in row.settings or ():
        typed(data["settings"], owner, dict)
    row.random = row.random or {}
    return row


def facts_line(facts: Mapping[str, Any]) -> str:
    return _line({"facts": facts})


def _line(data: Mapping[str, Any]) -> str:
    return json.dumps(data, separators=(",", ":")) + "\n"


def create(folder: str, rank: int) -> str:
    """Each process that trains gets a file of its own."""
    for number in itertools.count(rank + 1):
        path = os.path.join(folder, f"fingerprints{f'-{number}' * (number > 1)}.jsonl")
        with suppress(FileExistsError), open(path, "x") as file:
            file.write(f"{START}{FORMAT}}}\n")
            break
    return path


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(PATTERN), key=lambda file: (len(file.name), file.name))


def read(file: Path) -> Fingerprints:
    lines, found = read_lines(file), Fingerprints()
    try:
        version = typed(json.loads(next(lines, "")), "firstfault_fingerprints", int)
        if version > FORMAT:
            raise UsageError(
                f"{file} has format {version}, and this firstfault reads up to {FORMAT}; upgrade it"
            )
        found.add(lines)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not a file of firstfault's fingerprints: {error}") from None
    return found
