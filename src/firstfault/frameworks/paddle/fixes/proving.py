"""Replay the failing step with one remedy at a time."""

from __future__ import annotations

import math

from paddle import Tensor, nn

from firstfault.findings import Finding
from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.fixes import preparing
from firstfault.frameworks.paddle.fixes.preparing import PreparedFix
from firstfault.frameworks.paddle.program.optimizers import OptimizerHistory
from firstfault.frameworks.paddle.replay.graph import Graph
from firstfault.frameworks.paddle.replay.growth import Amplifier
from firstfault.frameworks.paddle.replay.origins import Origin
from firstfault.frameworks.paddle.replay.plan import ReplayPlan
from firstfault.frameworks.paddle.replay.playback import UNCHANGED, Change, obstacle_to
from firstfault.observations.candidates import CandidateFix, ClipError, ClipNorm, Result, Trial
from firstfault.observations.nonfinite import NonfiniteFault
from firstfault.rules import choosing, proof
from firstfault.training.trials import Clock, besides_diagnosis, climb

_MOST_PLACES = 4


class Bench:
    def __init__(
        self,
        replay_plan: ReplayPlan,
        graph: Graph,
        origin: Origin,
        amplifier: Amplifier | None,
        history: OptimizerHistory | None,
        names: Names,
    ) -> None:
        self._replay_plan, self._graph, self._origin = replay_plan, graph, origin
        self._amplifier, self._history, self._names = amplifier, history, names
        self._clock = Clock()
        self._steps = [origin.step] if origin.step else []
        self._other_graphs: list[Graph] = []  # A step has its outputs only while its graph lives.
        self._prepared_fixes: dict[CandidateFix, PreparedFix] = {}
        self._baseline: list[list[Tensor]] | None = None
        earlier = replay_plan.recorder.tape.passes(history.earlier_passes) if history else []
        self._healthy = None
        if earlier and replay_plan.parameters:
            healthy = ReplayPlan.of_gradients(replay_plan.recorder, earlier, replay_plan.parameters)
            self._healthy = None if obstacle_to(healthy.calls, may_run_user_code=True) else healthy

    def prove(self, finding: Finding, fault: NonfiniteFault) -> tuple[Finding, PreparedFix | None]:
        plan = choosing.for_step(fault)
        trials: list[Trial] = []
        with besides_diagnosis(self._replay_plan.recorder.process, "further remedies"):
            control = self._result(UNCHANGED) if plan.ladders else Result()
            # Without a control that fails, a clean replay would prove nothing.
            while control.spoiled:
                trials, self._prepared_fixes = [], {}
                for trial in climb(plan, self._attempt):
                    trials.append(trial)  # One by one, since the time may run out.
                if proof.best(trials) or not self._finds_another_place():
                    break
        chosen = proof.best(trials)
        fix = self._prepared_fixes.get(chosen.candidate) if chosen else None
        return proof.with_trials(finding, plan, trials), fix

    def _attempt(self, candidate: CandidateFix) -> Trial | None:
        if isinstance(candidate, ClipNorm):
            return self._clip_norm(candidate)
        if isinstance(candidate, ClipError) and self._amplifier:
            found = preparing.error_clipping(
                self._amplifier, candidate.threshold, self._graph, self._names
            )
        else:
            found = preparing.of_operations(candidate, self._steps)
        if found is None or any(t.summary == found.summary for t in self._prepared_fixes.values()):
            return None
        self._prepared_fixes[candidate], history = found, self._history
        result = self._result(found.change)
        usual_loss = history.usual("loss") if history else None
        return Trial(
            candidate=candidate,
            summary=found.summary,
            edits=found.edits,
            result=result,
            usual_norm=history.usual("gradient_norm") if history else None,
            usual_loss=usual_loss and max(1.0, usual_loss),
            change=self._change_by(found.change) if result.is_clean else None,
        )

    def _clip_norm(self, candidate: ClipNorm) -> Trial | None:
        """With Paddle's own clipping, on the gradients of a replay."""
        self._clock.before_replay()
        replay = self._replay_plan.play()
        gradients = self._replay_plan.gradients(replay)
        clipped = nn.ClipGradByGlobalNorm(candidate.limit)([(found, found) for found in gradients])
        if values.norm(found for _, found in clipped) < math.inf:
            return None
        summary = f"clip the gradient norm to {candidate.limit:g}"
        return Trial(
            candidate=candidate, summary=summary, edits=(), result=Result(spoiled="gradient")
        )

    def _result(self, change: Change) -> Result:
        self._clock.before_replay()
        return self._replay_plan.result(self._replay_plan.play(change))

    def _finds_another_place(self) -> bool:
        """As in `log(p)` and `log(1 - p)`: with one guarded, another needs the same guard."""
        last, first_op = next(reversed(self._prepared_fixes.values()), None), self._origin.first_op
        if last is None or first_op is None or self._amplifier or len(self._steps) >= _MOST_PLACES:
            return False
        self._clock.before_replay()
        graph, other = self._replay_plan.trace(self._names, last.change)
        self._other_graphs.append(graph)
        if not (other and other.first_op and other.step):
            return False
        is_new = all(step.call.site is not other.step.call.site for step in self._steps)
        if is_new and choosing.for_operation(other.first_op) == choosing.for_operation(first_op):
            self._steps.append(other.step)
            return True
        return False

    def _change_by(self, change: Change) -> float | None:
        """How far the remedy moves the loss and gradients of an earlier, healthy batch."""
        self._baseline = self._baseline or self._healthy_values(UNCHANGED)
        treated = self._baseline and self._healthy_values(change)
        if not (self._baseline and treated):
            return None
        return max(map(_distance, self._baseline, treated))

    def _healthy_values(self, change: Change) -> list[list[Tensor]] | None:
        if (replay_plan := self._healthy) is None:
            return None
        self._clock.before_replay()
        replay = replay_plan.play(change)
        is_clean = replay_plan.result(replay).is_clean
        return [replay_plan.losses(replay), replay_plan.gradients(replay)] if is_clean else None


def _distance(before: list[Tensor], after: list[Tensor]) -> float:
    pairs = [(values.array(a), values.array(b)) for a, b in zip(before, after, strict=False)]
    if len(before) != len(after) or any(a.shape != b.shape for a, b in pairs):
        return math.inf
    moved = math.sqrt(sum(float(((a.astype("float64") - b) ** 2).sum()) for a, b in pairs))
    return moved / (values.norm(before) or 1.0)
