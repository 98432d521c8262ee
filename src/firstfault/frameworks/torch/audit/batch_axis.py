"""Samples of one batch that affect each other, through an operation along the wrong axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor, nn

from firstfault.frameworks.torch.audit.check import Check
from firstfault.frameworks.torch.audit.experiment import Bench, Reading, differs
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.audit.token_leaks import next_token_axis
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.base.names import find_names
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.diagnose import sources
from firstfault.frameworks.torch.trace.graph import LayerCall, ModelInput, Node, Trace, ancestors
from firstfault.observations.common import Maker, Shape
from firstfault.observations.misuse import MixedBatch
from firstfault.rules.misuse import judge_mixing
from firstfault.watched import sites

_FEWEST_SAMPLES = 3
_MOST_SUSPECTS = 16


@dataclass
class _Samples:
    given: ModelInput
    count: int
    shuffled: bool  # By a loader, so that their order means nothing.


class BatchAxis(Check):
    rules = ("misuse/batch-axis",)

    def on_score(self, trace: Trace, score: Score) -> None:
        if (
            score.target is None
            or not score.is_loss
            or not self.audit.is_first(self, score.node.site)
        ):
            return
        feeding = ancestors([score.node])
        calls = {node.call for node in feeding}
        given = (self._samples(g, score) for g in trace.model_inputs if g.call in calls)
        samples, shape = next(filter(None, given), None), score.predicted.shape
        # A square of scores compares every sample with every other, as contrastive losses do.
        if (
            samples is None
            or shape == (samples.count, samples.count)
            or not shape
            or shape[0] % samples.count
        ):
            return
        self.audit.checked("misuse/batch-axis")
        layer = next((c for c in trace.sequence_layers if _runs_along(c, samples)), None)
        suspects = [n for n in trace.nodes if n in feeding and _may_mix(n, samples.count)][
            :_MOST_SUSPECTS
        ]
        if layer is None and not suspects:
            return
        bench = Bench(self.audit.replayer, trace, score.node, suspects)
        outcome = bench.conduct(
            "whether samples affect each other",
            lambda: _try(bench, score, samples, suspects),
            self.rules,
        )
        if outcome and outcome[0] and (layer or outcome[1] is not None):
            culprit = None if outcome[1] is None else suspects[outcome[1]]
            self.audit.say(judge_mixing(self._describe(samples, outcome[0], culprit, layer)))

    def _samples(self, given: ModelInput, score: Score) -> _Samples | None:
        """Where something other than the model says that the input's first axis is the batch."""
        shape, target = given.copy.shape, score.target
        if len(shape) < 2 or shape[0] < _FEWEST_SAMPLES or shape[0] == shape[1] or target is None:
            return None
        ref = given.call.inputs[given.place]
        batch = sources.batch_of(self.program.loaders, self.audit.recorder.tape, ref, ref())
        is_loaded = bool(
            batch and batch.indices and batch.feed.batched and len(batch.indices) == shape[0]
        )
        has_label_each = target.shape[:1] == shape[:1] and target.shape[1:2] != shape[1:2]
        if is_loaded or has_label_each or next_token_axis(given.copy, score) == 1:
            return _Samples(
                given, shape[0], is_loaded and batch is not None and batch.feed.shuffles
            )
        return None

    def _describe(
        self, samples: _Samples, affected: int, node: Node | None, layer: LayerCall | None
    ) -> MixedBatch:
        names = find_names()
        module = node.module if node else layer.module() if layer else None
        created = None
        if node is None and module is not None:
            holders = (
                (m, name)
                for m in structure.modules_of(module)
                for name, _ in structure.own_parameters(m).items()
            )
            created = next(
                filter(None, (self.program.parameters.creation(*h) for h in holders)), None
            )
        assert node or layer
        return MixedBatch(
            step=self.run.step,
            samples=samples.count,
            affected=affected,
            operation=node.maker()
            if node
            else Maker("forward", sites.location_of(layer and layer.site)),
            module=None if module is None else names.module(module),
            layer_type=None if node else type(module).__name__,
            batch_first=None if node else _is_batch_first(module),
            shape=node.inputs[0].shape if node else layer.shape if layer else (),
            result=node.shape if node else None,
            created_at=created.location if created else None,
        )


def _is_batch_first(layer: nn.Module | None) -> bool:
    flags = (
        vars(module).get("batch_first")
        for module in (structure.modules_of(layer) if layer is not None else ())
    )
    return bool(next((flag for flag in flags if flag is not None), False))


def _runs_along(call: LayerCall, samples: _Samples) -> bool:
    """Whether the layer takes the batch for its sequence."""
    shape = call.shape
    time, other = (1, 0) if _is_batch_first(call.module()) and len(shape) == 3 else (0, 1)
    if len(shape) not in (2, 3) or shape[time] != samples.count:
        return False
    if len(shape) == 2 or shape[other] == 1:
        return samples.shuffled  # Otherwise this may be one sequence, with a label for each step.
    return shape[other] % samples.count != 0


def _may_mix(node: Node, count: int) -> bool:
    if not node.inputs or not node.inputs[0].floating:
        return False
    before, after = node.inputs[0].shape, node.shape
    if node.name in Ops.SOFTMAX:
        return (
            node.dim == 0
            and after[0] == count
            and math.prod(after[1:]) > 1
            and count not in after[1:]
        )
    return node.name in ("view", "reshape") and (
        _moves(before, after, count) or _moves(after, before, count)
    )


def _moves(one: Shape, other: Shape, count: int) -> bool:
    """The batch is first in one shape, and has other axes before it in the other."""
    leading = next((size for size in other if size > 1), 1)
    return one[:1] == (count,) and count in other[1:] and leading % count != 0


def _try(
    bench: Bench, score: Score, samples: _Samples, suspects: list[Node]
) -> tuple[int, int | None]:
    """Change one sample. Returns how many others' predictions changed, and the suspect to blame."""
    original, count = samples.given.copy, samples.count
    chosen = 1
    donor = next((n for n in range(count) if not original[n].equal(original[chosen])), None)
    if donor is None:
        return 0, None
    changed = original.clone()
    changed[chosen] = original[donor]
    before, after = bench.run(), bench.run({samples.given: changed})
    moved = differs(*(r[score.node].operands[score.side] for r in (before, after)))
    if moved.dim() == 1 or len(moved) != count:
        by_step = (
            moved.reshape(-1, count, *moved.shape[1:]).transpose(0, 1).reshape(count, -1).any(1)
        )
        if int(by_step.sum()) == 1:
            return 0, None  # The rows are laid out time step by time step.
    rows = moved.reshape(count, -1).any(1)
    rows[chosen] = False
    spreading = (
        n
        for n, node in enumerate(suspects)
        if node in after and _spreads(before[node], after[node], count, chosen)
    )
    return int(rows.sum()), next(spreading, None)


def _spreads(before: Reading, after: Reading, count: int, chosen: int) -> bool:
    if before.result is None or after.result is None:
        return False
    went_in, came_out = (
        differs(before.operands[0], after.operands[0]),
        differs(before.result, after.result),
    )
    return _is_confined(went_in, count, chosen) and not _is_confined(came_out, count, chosen)


def _is_confined(changes: Tensor, count: int, chosen: int) -> bool:
    axes = (axis for axis, size in enumerate(changes.shape) if size == count)
    return any(int(changes.select(axis, chosen).sum()) == int(changes.sum()) > 0 for axis in axes)
