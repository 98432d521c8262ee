"""A target that is one of the input's columns, as it is or rescaled."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firstfault.frameworks.torch.audit.check import AuditContext, Step
from firstfault.frameworks.torch.audit.experiment import Bench, differs
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.audit.token_leaks import LeakCheck, has_bottleneck
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.names import find_names
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.record.tape import dependencies
from firstfault.frameworks.torch.trace.graph import ModelInput, Node, Trace
from firstfault.observations.leak import Probe, VisibleFeature
from firstfault.rules.leak import is_learnt, judge_feature
from firstfault.watched import sites

_MOST_ROWS = 256  # A cap on memory, with `_MOST_FEATURES`.
_MOST_SCORES = 256  # A cap on memory, for generated code.
_MOST_FEATURES = 2048  # 256 rows of so many doubles are 4 MiB; more is an image, not a table.
_FEWEST_VALUES = 6  # A line fits any 2 points; 4 more on it are no chance.
_CERTAINTY_BITS = 24  # Against a column that agrees with the labels by chance.
_EXACT = 1e-9  # Of the variance; float32's rounding stays far below this.
_FEW_TARGETS = 3  # More columns are taken for a series; a choice.


class FeatureLeaks(LeakCheck):
    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._rows: dict[object, tuple[Tensor, Tensor]] = {}  # Inputs and targets, until enough.
        self._suspects: list[tuple[nn.Module, VisibleFeature]] = []

    def on_new_run(self) -> None:
        super().on_new_run()
        self._rows.clear()

    def on_score(self, trace: Trace, score: Score) -> None:
        target = score.target
        if target is None or not score.is_loss or not target.dim() or score.weights is not None:
            return
        # A model that samples on the way, such as a conditional VAE, is given its target to encode.
        if any(map(_samples, score.feeding)):
            return
        for given in score.inputs(trace):
            copy = given.copy
            fits = copy.is_floating_point() and copy.dim() > 1 and len(copy) == len(target)
            if fits and max(copy[0].numel(), target[0].numel()) <= _MOST_FEATURES:
                self._examine(trace, score, given, target)

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        suspects, self._suspects = self._suspects, []
        # An autoencoder may have a loss for each column.
        if len({seen.element for _, seen in suspects}) == 1:
            model, seen = suspects[0]
            self._report(model, seen.element, seen, judge_feature)

    def forget_tensors(self) -> None:
        self._suspects = []

    def _examine(self, trace: Trace, score: Score, given: ModelInput, target: Tensor) -> None:
        node = score.node
        shapes = (given.copy.shape[1:], target.shape[1:])
        turn = sum(n.site is node.site and n.kept is not None for n in trace.nodes[: node.number])
        key = (node.site, node.grad_enabled, given.place, shapes, turn)
        is_known = key in self._rows or key in self._next_try
        has_room = len(self._rows) + len(self._next_try) < _MOST_SCORES
        if not ((is_known or has_room) and self._is_due(key)):
            return
        inputs = given.copy[:_MOST_ROWS].flatten(1).cpu().double()
        targets = target[:_MOST_ROWS].reshape(len(inputs), -1).cpu().double()
        if earlier := self._rows.pop(key, None):
            inputs, targets = torch.cat([earlier[0], inputs]), torch.cat([earlier[1], targets])
        pairs = _matches(inputs, targets, is_class=not target.is_floating_point())
        if pairs is None and len(inputs) < _MOST_ROWS:
            self._rows[key] = (inputs, targets)
            if _agreeing(inputs, targets).any():
                self.audit.look_again()
            return
        self.audit.checked(*self.rules)
        self._next_try[key] = math.inf
        if not pairs:
            return
        shift = _shift(pairs, inputs.shape[1], targets.shape[1])
        is_leak = shift or _is_leak(pairs, given.copy.shape, targets.shape[1])
        if not is_leak or self._is_computed(score, given):
            return
        column, feature = pairs[len(pairs) // 2]
        work = partial(_probe, given, column, feature, bool(shift))
        bench = Bench(self.audit.replayer, trace, score)
        probe = bench.conduct("whether the target is among the features", work, self.rules)
        models = modules_in(given.call.args[:1])
        if probe is None or not probe.depends or not models:
            return
        seen = VisibleFeature(
            step=self.run.step,
            model=find_names().module(models[0]),
            element=values.unravel(feature, given.copy.shape[1:]),
            features=inputs.shape[1],
            rows=len(inputs),
            identical=bool(inputs[:, feature].equal(targets[:, column])),
            shift=shift,
            probe=probe,
            called_at=sites.location_of(given.call.site),
            scored_at=score.node.location,
        )
        self._suspects.append((models[0], seen))
        self._retry(key, not is_learnt(probe) and not shift)

    def _is_computed(self, score: Score, given: ModelInput) -> bool:
        """A target that the program works out from the input makes an easy task, not a leak."""
        tape = self.audit.recorder.tape
        source = {id(given.ref)}
        made: set[int] = set()
        for call in dependencies(tape.calls, [], [score.node.inputs[1 - score.side].ref]):
            used = set(map(id, call.inputs))
            if used & made or (used & source and call.function.name not in Ops.REARRANGING):
                made.update(map(id, call.outputs))
            elif used & source:
                source.update(map(id, call.outputs))
        return bool(made)


def _samples(node: Node) -> bool:
    """Noise that a model draws, as opposed to made-up data."""
    is_random = node.name.startswith(("rand", "normal")) and node.function.random
    return is_random and bool(node.module_ref or node.name.endswith(("_like", "_")))


def _matches(inputs: Tensor, targets: Tensor, is_class: bool) -> list[tuple[int, int]] | None:
    """Target columns, each with the one feature that fixes it. None if the rows are too few."""
    kinds, counts = targets[:, 0].unique(return_counts=True)
    bits = float(-(counts * (counts / len(targets)).log2()).sum())
    is_varied = len(kinds) >= _FEWEST_VALUES and not is_class
    if not is_varied and bits < _CERTAINTY_BITS + math.log2(inputs.shape[1]):
        return None
    agree = _agreeing(inputs, targets)
    single = agree.sum(1) == 1
    return [(int(column), int(agree[column].int().argmax())) for column in single.nonzero()]


def _agreeing(inputs: Tensor, targets: Tensor) -> Tensor:
    """For each target column, the features that are it, rescaled."""
    x, y = (F.normalize(t - t.mean(0), dim=0, eps=1e-300).nan_to_num() for t in (inputs, targets))
    correlation = y.T @ x
    is_flag = len(targets[:, 0].unique()) == 2  # Which may be stored either way round.
    return (correlation.abs() if is_flag else correlation) > 1 - _EXACT


def _is_leak(pairs: list[tuple[int, int]], shape: torch.Size, targets: int) -> bool:
    features = math.prod(shape[1:])
    if targets <= _FEW_TARGETS and 2 * len(pairs) >= targets:
        return 2 * len(pairs) <= features - (targets > 1)
    last_step = features - (math.prod(shape[2:]) if len(shape) > 2 else 1)
    # A window that overlaps its horizon.
    column, feature = pairs[0]
    return len(pairs) == 1 and min(features, targets) >= 2 and column == 0 and feature >= last_step


def _shift(pairs: list[tuple[int, int]], features: int, targets: int) -> int | None:
    """How far the target runs ahead of the input, where it is the same series."""
    shifts = {feature - column for column, feature in pairs}
    is_series = 2 * len(pairs) > targets > _FEW_TARGETS and 2 * targets > features
    return min(shifts) if is_series and len(shifts) == 1 and min(shifts) > 0 else None


def _probe(given: ModelInput, column: int, feature: int, is_series: bool, bench: Bench) -> Probe:
    """Give each sample its neighbour's value of the feature."""
    original = given.copy
    side = bench.score.side
    changed = original.flatten(1).clone()
    changed[:, feature] = changed[:, feature].roll(1)
    is_new = changed[:, feature] != original.flatten(1)[:, feature]
    before, after = bench.read(), bench.read({given: changed.view_as(original)})
    moved = differs(before.operands[side], after.operands[side]).reshape(len(original), -1)
    moved = moved[:, column] if is_series and moved.shape[1] > column else moved.any(1)
    return Probe(
        tried=int(is_new.sum()),
        depends=int((moved & is_new).sum()),
        bottleneck=is_series and has_bottleneck(before.node, len(original), original.shape[1]),
        loss=None if is_series else before.figure,
        honest_loss=None if is_series else after.figure,
    )
