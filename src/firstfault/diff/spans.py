"""The updates among which two stored runs part, from their fingerprints and metrics."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from firstfault.diff import parting
from firstfault.diff.folders import COLUMNS, Series, Stored
from firstfault.diff.parting import Pair

_NORM_SLACK = 1e-5  # The same gradients, summed in another order.


@dataclass
class Training:
    """One optimizer of one rank, in both runs."""

    rank: int
    pairs: Sequence[Pair]  # The updates that have fingerprints.
    theirs: Series
    ours: Series

    @property
    def length(self) -> int:
        return min(len(self.theirs.get("loss", ())), len(self.ours.get("loss", ())))

    def gap(self, column: str, step: int) -> float:
        one, other = self.theirs[column][step], self.ours[column][step]
        is_unknown = column != "loss" and math.isnan(one + other)
        return 0.0 if is_unknown else parting.gap(one, other)

    def differs(self, column: str, step: int) -> bool:
        return self.gap(column, step) > _NORM_SLACK * (column == "gradient_norm")

    def first_figure(self, start: int, end: int) -> tuple[int, str] | None:
        """The weights are the same before `start`. A figure that differed there says nothing."""
        before = range(min(start, self.length))
        columns = [c for c in COLUMNS if not any(self.differs(c, step) for step in before)]
        steps = range(start, min(end + 1, self.length))
        return next(((n, c) for n in steps for c in columns if self.differs(c, n)), None)


@dataclass
class Span:
    training: Training
    first: int
    last: int  # The first update that leaves other weights is one of these.
    pair: Pair | None  # The first fingerprints that show it.
    figure: tuple[int, str] | None


def trainings_of(before: Stored, after: Stored) -> Iterator[Training]:
    for rank in sorted(before.metrics.keys() & after.metrics.keys()):
        theirs, ours = before.metrics[rank], after.metrics[rank]
        numbers, pairs = {n: n for n in ours if n in theirs}, []
        if rank in before.ranks and rank in after.ranks:
            runs = before.ranks[rank], after.ranks[rank]
            numbers, pairs = parting.optimizers_paired(*runs), parting.paired(*runs)
            if runs[0].facts.get("device") != runs[1].facts.get("device"):
                pairs = [_without_tensors(pair) for pair in pairs]
        for number, other in numbers.items():
            own = [pair for pair in pairs if pair.after.optimizer == number]
            yield Training(rank, own, theirs.get(other, {}), ours.get(number, {}))


def _without_tensors(pair: Pair) -> Pair:
    """A device makes checksums of another kind than the host does."""
    names = ("start", "batch", "inputs", "gradients", "weights", "held")
    blank: Any = dict.fromkeys(names)
    return Pair(replace(pair.before, **blank), replace(pair.after, **blank), pair.counts)


def span_of(training: Training) -> Span | None:
    pairs = [pair for pair in training.pairs if None not in (pair.before.held, pair.after.held)]
    place = parting.first_parted(pairs)
    same = pairs[:place]
    first = same[-1].after.step + 1 if same else 0
    pair = None if place is None else pairs[place]
    figure = training.first_figure(first, pair.after.step if pair else training.length)
    if figure is None:
        return pair and Span(training, first, pair.after.step, pair, None)
    if pair is None:
        pair = next((each for each in training.pairs if each.after.step >= figure[0]), None)
    return Span(training, first, figure[0], pair, figure)
