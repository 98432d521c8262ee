"""Pair the updates of two runs, and find the first that leaves other weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from firstfault.rules import rounding
from firstfault.storage.fingerprints import Fingerprints, Row, Settings

# These choose a kernel, or only count: they change no more than rounding does.
KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
_DERIVED = ("initial_lr", "base_lrs", "decoupled_weight_decay", "verbose")
_JUMP = 100  # Rounding errors grow from update to update by far less than this.
_LEAST_JUMP = 1e-3  # One ReLU that flips moves a loss by less.
_DRIFTED = 1e-2  # Past this gap, a real difference no longer stands out.


class Pair(NamedTuple):
    before: Row
    after: Row
    counts: tuple[int, int]  # Their places among each run's updates.

    @property
    def has_parted(self) -> bool:
        return not self.after.has_weights_of(self.before)

    def differs(self, name: str) -> bool:
        one, other = getattr(self.before, name), getattr(self.after, name)
        return None not in (one, other) and repr(one) != repr(other)  # A NaN equals itself.

    def generators(self) -> list[str]:
        """Those whose states differ."""
        ours = self.after.random
        return [
            name for name, state in self.before.random.items() if ours.get(name, state) != state
        ]


class Change(NamedTuple):
    owner: str  # As "optimizer 0".
    name: str
    before: Any
    after: Any

    @property
    def is_numeric(self) -> bool:
        """Whether it asks for other numbers, and not only for another way to compute them."""
        is_flag = self.owner in ("PyTorch", "Paddle")
        return not is_flag and self.name not in KERNEL_CHOICES


def successions(order: Iterable[int]) -> dict[int, tuple[int, int]]:
    """From the optimizer of each update: for each, the first of its line, and the updates so far.

    One that is made for each epoch or at a resume carries on the training of the one before.
    """
    spans: dict[int, list[int]] = {}
    for place, number in enumerate(order):
        span = spans.setdefault(number, [place, place, 0])
        span[1:] = place, span[2] + 1
    found, ends = {}, dict[int, tuple[int, int]]()  # Of each line: its last place, and its length.
    for number, (first, last, length) in spans.items():
        line = next((line for line, (end, _) in ends.items() if end < first), number)
        so_far = ends.get(line, (0, 0))[1]
        found[number], ends[line] = (line, so_far), (last, so_far + length)
    return found


def joined(run: Fingerprints, lines: Mapping[int, tuple[int, int]] | None = None) -> Fingerprints:
    lines = successions(row.optimizer for row in run.rows) if lines is None else lines
    rows = []
    for row in run.rows:
        line, so_far = lines.get(row.optimizer, (row.optimizer, 0))
        rows.append(replace(row, optimizer=line, step=row.step + so_far) if so_far else row)
    return Fingerprints(run.facts, rows)


def optimizers_paired(before: Fingerprints, after: Fingerprints) -> dict[int, int]:
    """The earlier run's number for each of the later one's: by their weights, or else in order."""
    theirs, ours = (_starts(run) for run in (before, after))
    found = {}
    for number, start in ours.items():
        other = next((n for n, s in theirs.items() if s == start and s is not None), None)
        if other is not None:
            found[number] = other
            del theirs[other]
    return found | dict(zip([n for n in ours if n not in found], theirs, strict=False))


def _starts(run: Fingerprints) -> dict[int, int | None]:
    return dict(sorted({row.optimizer: row.start for row in reversed(run.rows)}.items()))


def paired(before: Fingerprints, after: Fingerprints) -> list[Pair]:
    numbers = optimizers_paired(before, after)
    places = {(row.optimizer, row.step): place for place, row in enumerate(before.rows)}
    pairs = []
    for count, row in enumerate(after.rows):
        if (place := places.get((numbers.get(row.optimizer, -1), row.step))) is not None:
            pairs.append(Pair(before.rows[place], row, (place, count)))
    return pairs


def first_parted(pairs: Sequence[Pair]) -> int | None:
    return next((place for place, pair in enumerate(pairs) if pair.has_parted), None)


def since_when(pairs: Sequence[Pair], place: int, generator: str) -> int | None:
    """The first of the updates in a row, up to this one, after which its states differ."""
    first = None
    while place >= 0 and generator in pairs[place].generators():
        first, place = place, place - 1
    return first


def changes(pair: Pair) -> list[Change]:
    """Of the settings, the weightiest first. Groups may be split or reordered with no effect."""
    before, after = pair.before.settings or {}, pair.after.settings or {}
    found = []
    for owner in {**after, **before}:
        kind = owner.partition(" ")[0]
        theirs, ours = (
            [s for o, s in side.items() if o.startswith(kind)] for side in (before, after)
        )
        if owner in before and owner in after:
            if after[owner] not in theirs or before[owner] not in ours:
                found += changed(owner, before[owner], after[owner])
        elif kind != "optimizer":
            sides = (side.get(owner, {}).get("class") for side in (before, after))
            found.append(Change(owner, "class", *sides))
        elif theirs and ours and (one := after.get(owner) or before[owner]):
            if owner in after and one not in theirs:
                found += changed(owner, theirs[0], one)
            elif owner in before and one not in ours:
                found += changed(owner, one, ours[0])
    return sorted(found, key=lambda change: not change.is_numeric)


def changed(owner: str, before: Settings, after: Settings) -> list[Change]:
    names = [name for name in after if name in before and name not in _DERIVED]
    found = [Change(owner, n, before[n], after[n]) for n in names if before[n] != after[n]]
    return sorted(found, key=lambda change: change.name != "class")


def gap(one: float | None, other: float | None) -> float:
    if one is None or other is None or repr(one) == repr(other):
        return 0.0
    error = abs(one - other) / max(abs(one), abs(other), 1e-30)
    return error if math.isfinite(error) else math.inf


def floor_of(dtypes: Iterable[str]) -> float:
    return max(map(rounding.roundoff, dtypes), default=rounding.SINGLE)


class Drift:
    """How far rounding has taken two losses apart, and whether the next gap is of another kind."""

    def __init__(self, floor: float) -> None:
        self._least = max(_LEAST_JUMP, rounding.output_limit(floor))
        self._most = max(_DRIFTED, 3 * self._least)
        self.so_far = floor

    @property
    def is_lost(self) -> bool:
        return self.so_far > self._most

    def jumps(self, new: float) -> bool:
        is_jump = new > max(self._least, min(_JUMP * self.so_far, 10 * self._most))
        self.so_far = self.so_far if is_jump else max(self.so_far, new)
        return is_jump


def beyond_rounding(pairs: Sequence[Pair], start: int, drift: Drift) -> Iterator[int]:
    """The later updates at which the runs differ in another way, until they have drifted apart."""
    known = {(change.owner, change.name) for change in changes(pairs[start])}
    for place, pair in enumerate(pairs[start + 1 :], start + 1):
        is_new = (c.is_numeric and (c.owner, c.name) not in known for c in changes(pair))
        if drift.jumps(gap(pair.before.loss, pair.after.loss)) or any(is_new):
            yield place
        if drift.is_lost:
            return
