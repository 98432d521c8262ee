"""Replay the failing step with one remedy at a time."""

from __future__ import annotations

import math

from paddle import Tensor, nn

from firstfault.findings import Finding
from firstfault.frameworks.paddle import cures, values
from firstfault.frameworks.paddle.cures import Treatment
from firstfault.frameworks.paddle.graph import Graph
from firstfault.frameworks.paddle.growth import Amplifier
from firstfault.frameworks.paddle.ledger import Ledger
from firstfault.frameworks.paddle.names import Names
from firstfault.frameworks.paddle.origins import Origin
from firstfault.frameworks.paddle.replay import UNCHANGED, Change, obstacle_to
from firstfault.frameworks.paddle.scene import Scene
from firstfault.observations.nonfinite import NonfiniteFault
from firstfault.observations.remedy import ClipError, ClipNorm, Remedy, Result, Trial
from firstfault.rules import proof
from firstfault.rules import remedies as plans
from firstfault.watched.trials import Clock, besides_diagnosis, climb

_MOST_PLACES = 4


class Bench:
    def __init__(
        self,
        scene: Scene,
        graph: Graph,
        origin: Origin,
        amplifier: Amplifier | None,
        ledger: Ledger | None,
        names: Names,
    ) -> None:
        self._scene, self._graph, self._origin = scene, graph, origin
        self._amplifier, self._ledger, self._names = amplifier, ledger, names
        self._clock = Clock()
        self._steps = [origin.step] if origin.step else []
        self._other_graphs: list[Graph] = []  # A step has its outputs only while its graph lives.
        self._treatments: dict[Remedy, Treatment] = {}
        self._baseline: list[list[Tensor]] | None = None
        earlier = scene.watcher.recorder.tape.passes(ledger.earlier_passes) if ledger else []
        self._healthy = None
        if earlier and scene.parameters:
            healthy = Scene.of_gradients(scene.watcher, earlier, scene.parameters)
            self._healthy = None if obstacle_to(healthy.calls, may_run_user_code=True) else healthy

    def prove(self, finding: Finding, fault: NonfiniteFault) -> tuple[Finding, Treatment | None]:
        plan = plans.for_step(fault)
        trials: list[Trial] = []
        with besides_diagnosis(self._scene.watcher.process, "further remedies"):
            control = self._result(UNCHANGED) if plan.ladders else Result()
            # Without a control that fails, a clean replay would prove nothing.
            while control.spoiled:
                trials, self._treatments = [], {}
                for trial in climb(plan, self._attempt):
                    trials.append(trial)  # One by one, since the time may run out.
                if proof.best(trials) or not self._finds_another_place():
                    break
        chosen = proof.best(trials)
        cure = self._treatments.get(chosen.remedy) if chosen else None
        return proof.with_trials(finding, plan, trials), cure

    def _attempt(self, remedy: Remedy) -> Trial | None:
        if isinstance(remedy, ClipNorm):
            return self._clip_norm(remedy)
        if isinstance(remedy, ClipError) and self._amplifier:
            found = cures.error_clipping(
                self._amplifier, remedy.threshold, self._graph, self._names
            )
        else:
            found = cures.of_operations(remedy, self._steps)
        if found is None or any(t.summary == found.summary for t in self._treatments.values()):
            return None
        self._treatments[remedy], ledger = found, self._ledger
        result = self._result(found.change)
        usual_loss = ledger.usual("loss") if ledger else None
        return Trial(
            remedy=remedy,
            summary=found.summary,
            edits=found.edits,
            result=result,
            usual_norm=ledger.usual("gradient_norm") if ledger else None,
            usual_loss=usual_loss and max(1.0, usual_loss),
            change=self._change_by(found.change) if result.is_clean else None,
        )

    def _clip_norm(self, remedy: ClipNorm) -> Trial | None:
        """With Paddle's own clipping, on the gradients of a replay."""
        self._clock.before_replay()
        replay = self._scene.play()
        gradients = self._scene.gradients(replay)
        clipped = nn.ClipGradByGlobalNorm(remedy.limit)([(found, found) for found in gradients])
        if values.norm(found for _, found in clipped) < math.inf:
            return None
        summary = f"clip the gradient norm to {remedy.limit:g}"
        return Trial(remedy=remedy, summary=summary, edits=(), result=Result(spoiled="gradient"))

    def _result(self, change: Change) -> Result:
        self._clock.before_replay()
        return self._scene.result(self._scene.play(change))

    def _finds_another_place(self) -> bool:
        """As in `log(p)` and `log(1 - p)`: with one guarded, another needs the same guard."""
        last, birth = next(reversed(self._treatments.values()), None), self._origin.birth
        if last is None or birth is None or self._amplifier or len(self._steps) >= _MOST_PLACES:
            return False
        self._clock.before_replay()
        graph, other = self._scene.trace(self._names, last.change)
        self._other_graphs.append(graph)
        if not (other and other.birth and other.step):
            return False
        is_new = all(step.call.site is not other.step.call.site for step in self._steps)
        if is_new and plans.for_operation(other.birth) == plans.for_operation(birth):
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
        if (scene := self._healthy) is None:
            return None
        self._clock.before_replay()
        replay = scene.play(change)
        is_clean = scene.result(replay).is_clean
        return [scene.losses(replay), scene.gradients(replay)] if is_clean else None


def _distance(before: list[Tensor], after: list[Tensor]) -> float:
    pairs = [(values.array(a), values.array(b)) for a, b in zip(before, after, strict=False)]
    if len(before) != len(after) or any(a.shape != b.shape for a, b in pairs):
        return math.inf
    moved = math.sqrt(sum(float(((a.astype("float64") - b) ** 2).sum()) for a, b in pairs))
    return moved / (values.norm(before) or 1.0)
