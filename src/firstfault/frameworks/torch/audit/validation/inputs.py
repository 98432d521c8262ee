"""Evaluation inputs that are prepared otherwise than the training's."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit.check import AuditContext, module_name
from firstfault.frameworks.torch.audit.experiment import Bench
from firstfault.frameworks.torch.audit.validation import stored
from firstfault.frameworks.torch.audit.validation.evaluations import (
    EvaluationCheck,
    Scored,
    Source,
    compared,
)
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.observations.tuning import Place
from firstfault.observations.validation import Comparison, OtherInputs, Spread
from firstfault.rules.validation import differ, judge_inputs
from firstfault.training import data_lines
from firstfault.training.learning.columns import ColumnOrder, column_orders
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_BATCHES = 8  # Of training, whose figures are kept.
_FEWEST_SAMPLES = 8  # Of training; fewer do not show a spread.
_MOST_ELEMENTS = 2**17  # Of a batch. They give a mean to 1% of the spread.
_MOST_CHANNELS = 512
_COLOURS = (3, 4)
_MOST_TRIES, _MOST_ROUNDS = 4, 5  # Batches of one evaluation, and evaluations; caps on time.
_MOST_SETS = 16  # A cap on memory.


class Moments(NamedTuple):
    """One row for each channel: the mean, the mean square, the lowest and the highest."""

    table: Tensor
    axis: int
    samples: int

    def spreads(self) -> list[Spread]:
        return [Spread(m, max(0, s - m * m) ** 0.5, *ends) for m, s, *ends in self.table.tolist()]

    def whole(self) -> Moments:
        return self._replace(table=_pooled(self.table[:, None]))


class Change(NamedTuple):
    inputs: Tensor
    training: Spread
    evaluation: Spread
    channel: int | None = None
    is_reversed: bool = False
    columns: ColumnOrder | None = None


@dataclass
class _Training:
    source: Source
    batches: deque[Moments] = field(default_factory=lambda: deque(maxlen=_BATCHES))
    # For each evaluated set: the step, how many batches were tried then, and at how many steps.
    tries: dict[object, tuple[int, int, int]] = field(default_factory=dict)
    alike: set[object] = field(default_factory=set)
    is_said: bool = False


class OtherPreparation(EvaluationCheck):
    rules = ("learning/validation-inputs",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._models: IdentityMap[_Training] = IdentityMap()
        self._found: list[tuple[_Training, object, OtherInputs]] = []

    def forget_tensors(self) -> None:
        self._models.clear()
        self._found = []

    def on_training(self, key: Tensor, given: Tensor, source: Source) -> None:
        if moments := moments_of(given):
            known = self._models.get(key) or self._models.put(key, _Training(source))
            if known.batches and known.batches[-1].table.shape != moments.table.shape:
                known.batches.clear()
            known.source = source
            known.batches.append(moments)

    def on_evaluation(self, key: Tensor, scored: Scored) -> None:
        known, which = self._models.get(key), scored.source.key
        if known is None or known.is_said or len(known.tries) >= _MOST_SETS:
            return
        step, tries, rounds = known.tries.get(which, (-1, 0, 0))
        tries, rounds = (tries + 1, rounds) if step == self.run.updates else (1, rounds + 1)
        is_known = which in known.alike or any(which == found[1] for found in self._found)
        if is_known or tries > _MOST_TRIES or rounds > _MOST_ROUNDS:
            self.wants_another &= rounds <= _MOST_ROUNDS
            return
        known.tries[which] = self.run.updates, tries, rounds
        own, tables = moments_of(scored.given), torch.stack([m.table for m in known.batches])
        samples = sum(moments.samples for moments in known.batches)
        if own is None or own.table.shape != tables.shape[1:] or samples < _FEWEST_SAMPLES:
            return
        self.audit.checked(*self.rules)
        training = own._replace(table=_pooled(tables))
        changes = _changes(scored.given, training, own)
        is_alike = not changes
        if scored.given.dim() == 2 and which != known.source.key:
            holders = (source.dataset() for source in (known.source, scored.source))
            orders = column_orders(len(own.table), holders)
            changes += [_reordered(scored.given, training, own, order) for order in orders]
        if not changes:
            known.alike.add(which)
            return
        bench = Bench(self.audit.replayer, scored.trace, scored.score)
        subject = "whether evaluation inputs are prepared as in training"
        found = bench.conduct(subject, partial(_best, scored, changes), self.rules)
        best, harms = found or (None, True)
        if is_alike and harms:
            known.alike.add(which)
        self.wants_another = not best and which not in known.alike
        if best:
            self._found.append((known, which, self._describe(known, scored, *best)))

    def after_update(self, update: Update) -> None:
        self.finish()

    def finish(self) -> None:
        """By now the other sets of this round have been evaluated."""
        found, self._found = self._found, []
        for known, _, seen in found:
            others = known.alike - {known.source.key}
            known.is_said = self.audit.say(
                judge_inputs(replace(seen, has_other_evaluation=bool(others)))
            )

    def _describe(
        self, known: _Training, scored: Scored, change: Change, scores: Comparison
    ) -> OtherInputs:
        self.audit.look_again()  # So that the next update is heard of.
        trained, evaluated = known.source, scored.source
        datasets = [source.dataset() for source in (trained, evaluated)]
        return OtherInputs(
            step=self.run.step,
            model=module_name(scored.model) or "the model",
            training=change.training,
            evaluation=change.evaluation,
            channel=change.channel,
            is_reversed=change.is_reversed,
            columns=change.columns,
            scores=scores,
            is_stored_alike=_are_stored_alike(*datasets),
            places=_places(trained, scored, datasets, of_columns=bool(change.columns)),
        )


def moments_of(given: Tensor) -> Moments | None:
    """Images have their channels second, and tables and sequences their features last."""
    if not given.is_floating_point() or given.dim() < 2:
        return None
    is_first = given.dim() > 2 and given.shape[1] <= min(given.shape[-1], _COLOURS[-1])
    axis = 1 if is_first else given.dim() - 1
    channels = given.shape[axis] if given.shape[axis] <= _MOST_CHANNELS else 1
    lines = given.detach().movedim(axis, -1)
    while lines.numel() > _MOST_ELEMENTS and max(lines.shape[:-1]) > 1:
        longest = max(range(lines.dim() - 1), key=lambda n: lines.shape[n])
        lines = lines[(slice(None),) * longest + (slice(None, None, 2),)]
    rows = lines.cpu().double().reshape(-1, channels)
    table = torch.stack([rows.mean(0), rows.square().mean(0), rows.amin(0), rows.amax(0)], 1)
    return Moments(table, axis, len(given)) if table.isfinite().all() else None


def _pooled(tables: Tensor) -> Tensor:
    """Along the first axis."""
    parts = [tables[..., :2].mean(0), tables[..., 2:3].amin(0), tables[..., 3:].amax(0)]
    return torch.cat(parts, -1)


def _changes(given: Tensor, training: Moments, own: Moments) -> list[Change]:
    """The ways to make these inputs like the training's. None if they are like them."""
    (trained,), (evaluated,) = training.whole().spreads(), own.whole().spreads()
    pairs = list(zip(training.spreads(), own.spreads(), strict=True))
    odd = [channel for channel, pair in enumerate(pairs) if differ(*pair)]
    # Among many features, a few differ by chance.
    is_by_channel = len(pairs) > 1 and len(odd) > len(pairs) / 3 and own.samples > 1
    changes = []
    if len(pairs) == _COLOURS[0] and given.dim() > 3 and odd:
        mirrored = zip(training.spreads(), reversed(own.spreads()), strict=True)
        if not any(differ(*pair) for pair in mirrored):
            changes.append(Change(given.flip(own.axis), *pairs[odd[0]], odd[0], True))
    if differ(trained, evaluated):
        changes.append(
            Change(_rescaled(given, [(trained, evaluated)], own.axis), trained, evaluated)
        )
    if is_by_channel:
        worst = max(odd, key=lambda n: abs(pairs[n][0].mean - pairs[n][1].mean) / pairs[n][0].std)
        shown = (trained, evaluated, None) if differ(trained, evaluated) else (*pairs[worst], worst)
        changes.append(Change(_rescaled(given, pairs, own.axis), *shown))
    return changes


def _rescaled(given: Tensor, pairs: list[tuple[Spread, Spread]], axis: int) -> Tensor:
    factors = [to.std / now.std if now.std else 1.0 for to, now in pairs]
    shifts = [to.mean - now.mean * f for (to, now), f in zip(pairs, factors, strict=True)]
    shape = [-1 if n == axis else 1 for n in range(given.dim())]
    factor, shift = (given.new_tensor(numbers).view(shape) for numbers in (factors, shifts))
    return torch.addcmul(shift, given.detach(), factor)


def _reordered(given: Tensor, training: Moments, own: Moments, order: ColumnOrder) -> Change:
    """The program may have standardised each column with another's mean and spread."""
    inputs, spreads = given.detach()[:, order.undoing], own.spreads()
    pairs = list(zip(training.spreads(), (spreads[n] for n in order.undoing), strict=True))
    if any(differ(*pair) for pair in pairs):
        inputs = _rescaled(inputs, pairs, own.axis)
    return Change(inputs, *pairs[0], columns=order)


def _best(
    scored: Scored, changes: list[Change], bench: Bench
) -> tuple[tuple[Change, Comparison] | None, bool]:
    """Another order of columns must beat all before it. And whether each change does harm."""
    best, harms = None, True
    if (before := scored.scores(bench)) is None:
        return best, harms
    measure, bar = before
    for change in changes:
        if (best and not change.columns) or not (after := scored.scores(bench, change.inputs)):
            continue
        harms &= compared(measure, after[1], before[1]).is_better
        if compared(measure, bar, after[1]).is_better:
            best, bar = (change, compared(*before, after[1])), after[1]
    return best, harms


def _are_stored_alike(one: Any, other: Any) -> bool:
    """Their largest arrays of one name hold like values."""
    held = [getattr(dataset, "__dict__", {}) for dataset in (one, other)]
    names = [name for name in held[0] if all(stored.is_array(h.get(name)) for h in held)]
    if one is other or not names:
        return False
    name = max(names, key=lambda name: held[0][name].nbytes)
    spreads = []
    for array in (attributes[name] for attributes in held):
        if array.ndim < 2 or not array.nbytes:
            return False
        some = array[:: max(1, len(array) // 64)].reshape(-1)
        numbers = some[:: max(1, len(some) // _MOST_ELEMENTS) | 1].tolist()
        if type(numbers[0]) not in (int, float):
            return False
        moments = moments_of(torch.tensor(numbers, dtype=torch.float64, device="cpu")[:, None])
        spreads += moments.spreads() if moments else []
    return len(spreads) == 2 and not differ(*spreads)


def _places(
    trained: Source, scored: Scored, datasets: list[Any], *, of_columns: bool
) -> tuple[Place, ...]:
    evaluated = scored.source
    origins = data_lines.origins_in(evaluated.files() + trained.files())
    ours, theirs = (source.history(origins) for source in (evaluated, trained))
    if not evaluated.feed and (slice_at := origins.holding(scored.given)) and slice_at not in ours:
        ours.insert(0, slice_at)
    here, there = "the evaluation's inputs are prepared here", "the training's are prepared here"
    called: Place = (sites.location_of(evaluated.site), "they are evaluated here")
    if of_columns:
        apart = [*(s for s in ours if s not in theirs), *(s for s in theirs if s not in ours)]
        picks = [*data_lines.sortings([*apart, *ours]), *(spot.location() for spot in apart)]
        return (
            *((at, "the columns are picked here") for at in [*dict.fromkeys(picks)][:3]),
            called,
        )
    if trained.scaled_at or evaluated.scaled_at:
        in_loop = (sites.location_of(evaluated.scaled_at), here)
        return (in_loop, called, (sites.location_of(trained.scaled_at), there))
    own = [*data_lines.transforms(origins, *datasets[::-1]), *data_lines.scalings(ours, theirs)]
    other = [*data_lines.transforms(origins, *datasets), *data_lines.scalings(theirs, ours)]
    made = [spot.location() for spot in ours if all(spot.node is not t.node for t in theirs)]
    made = list(dict.fromkeys([*own[:1], *sorted(made, key=lambda at: at.line)[-3:], *made[:1]]))
    return (
        *((location, here) for location in made[:1]),
        *((location, "and given to the evaluation here") for location in made[1:2]),
        *((location, there) for location in other[:1]),
        called,
    )
