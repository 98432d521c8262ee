"""Paddle's replays for the bench."""

from __future__ import annotations

import math
from typing import Any

from paddle import Tensor, nn

from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.fixes.preparing import Expression, error_clipping
from firstfault.frameworks.paddle.program.optimizers import OptimizerHistory
from firstfault.frameworks.paddle.replay.graph import Graph
from firstfault.frameworks.paddle.replay.growth import Amplifier
from firstfault.frameworks.paddle.replay.origins import Origin
from firstfault.frameworks.paddle.replay.plan import ReplayPlan
from firstfault.frameworks.paddle.replay.playback import UNCHANGED, Change, Replay, obstacle_to
from firstfault.observations.candidates import CandidateFix, ClipError, ClipNorm, Result
from firstfault.observations.nonfinite import Operation
from firstfault.training.bench import Bench
from firstfault.training.trials import PreparedFix, work_of

_PASSES = 3  # Backward, which is not taped, is about twice the work of forward.


class StepBench(Bench[Expression]):
    def __init__(
        self,
        plan: ReplayPlan,
        graph: Graph,
        origin: Origin,
        amplifier: Amplifier | None,
        history: OptimizerHistory | None,
        names: Names,
    ) -> None:
        work = sum(
            work_of((math.prod(v.tensor.shape), v.tensor.place.is_cpu_place()) for v in step.inputs)
            for step in graph.steps
        )
        super().__init__(history, origin.first_op, Expression.at(origin.step), _PASSES * work)
        self._plan = plan
        self._graph = graph
        self._amplifier = amplifier
        self._names = names
        self._earlier = plan.recorder.tape.passes(history.earlier_passes) if history else []

    def fails_as_it_is(self) -> bool:
        return bool(self._plan.result(self._play(self._plan, UNCHANGED)).spoiled)

    def prepared(self, candidate: CandidateFix) -> PreparedFix | None:
        if isinstance(candidate, ClipNorm):
            return PreparedFix(candidate.summary, nn.ClipGradByGlobalNorm(candidate.limit))
        if isinstance(candidate, ClipError) and self._amplifier:
            return error_clipping(candidate, self._amplifier, self._graph, self._names)
        return self.rewritten(candidate)

    def together(self, changes: list[Change]) -> Change:
        return Change(tuple(rewrite for change in changes for rewrite in change.rewrites))

    def result(self, change: Any) -> Result | None:
        if isinstance(change, Change):
            return self._plan.result(self._play(self._plan, change))
        # Paddle's own clipping, which is only tried to show that it comes too late.
        gradients = self._plan.gradients(self._play(self._plan, UNCHANGED))
        clipped = (found for _, found in change([(found, found) for found in gradients]))
        return None if values.norm(clipped) < math.inf else Result(spoiled="gradient")

    def origin_with(self, change: Change) -> tuple[Operation | None, Expression | None]:
        self.before_replay()
        _graph, origin = self._plan.trace(self._names, change)  # It holds the steps' outputs.
        return (origin.first_op, Expression.at(origin.step)) if origin else (None, None)

    def healthy_values(self, change: Change) -> list[list[Tensor]] | None:
        if not (self._earlier and self._plan.parameters):
            return None
        plan = ReplayPlan.of_gradients(self._plan.recorder, self._earlier, self._plan.parameters)
        if obstacle_to(plan.calls, may_run_user_code=True):
            return None
        replay = self._play(plan, change)
        return (
            [plan.losses(replay), plan.gradients(replay)] if plan.result(replay).is_clean else None
        )

    def distance(self, before: list[Tensor], after: list[Tensor]) -> float:
        pairs = [(values.array(a), values.array(b)) for a, b in zip(before, after, strict=False)]
        if len(before) != len(after) or any(a.shape != b.shape for a, b in pairs):
            return math.inf
        moved = math.sqrt(sum(float(((a.astype("float64") - b) ** 2).sum()) for a, b in pairs))
        return moved / (values.norm(before) or 1.0)

    def _play(self, plan: ReplayPlan, change: Change) -> Replay:
        self.before_replay()
        return plan.play(change)
