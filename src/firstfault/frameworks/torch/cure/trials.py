"""Replay the failing step with one remedy at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from firstfault.frameworks.torch import scene as scenes
from firstfault.frameworks.torch import values
from firstfault.frameworks.torch.cure.changes import KeepRows, Several, Treatment
from firstfault.frameworks.torch.cure.numeric import Expression
from firstfault.frameworks.torch.cure.rewriting import Rewrite
from firstfault.frameworks.torch.ledger import Ledger
from firstfault.frameworks.torch.replay import Change, Replay
from firstfault.frameworks.torch.sandbox import Sandbox
from firstfault.frameworks.torch.scene import Scene
from firstfault.frameworks.torch.trace.running import Unfit
from firstfault.observations.remedy import Plan, Remedy, Result, Trial
from firstfault.rules import proof
from firstfault.watched.trials import Clock, OutOfTime, climb


@dataclass
class Trials:
    done: list[Trial] = field(default_factory=list)
    treatments: dict[Remedy, Treatment] = field(default_factory=dict)

    def climb(self, plan: Plan, attempt: Callable[[Remedy], Trial | None]) -> None:
        for trial in climb(plan, attempt):  # One by one, as time may run out.
            self.done.append(trial)

    def rewrites(self) -> list[Change]:
        changes = (treatment.change for treatment in self.treatments.values())
        return [change for change in changes if isinstance(change, Rewrite | Several)]

    def forget_rewrites(self) -> None:
        """They are about to be tried again, in more places."""
        stale = set(map(id, self.rewrites()))
        self.treatments = {r: t for r, t in self.treatments.items() if id(t.change) not in stale}
        self.done = [trial for trial in self.done if trial.remedy in self.treatments]

    @property
    def cure(self) -> Treatment | None:
        chosen = proof.best(self.done)
        return self.treatments.get(chosen.remedy) if chosen else None


class StepBench:
    def __init__(self, scene: Scene, ledger: Ledger | None, clock: Clock) -> None:
        self._scene = scene
        self._clock = clock
        self._usual_norm = ledger.usual("gradient_norm") if ledger and scene.has_gradients else None
        self._usual_loss = ledger.usual("loss") if ledger else None
        self._healthy = scenes.before(scene.recorder)
        self._baseline: list[list[Tensor]] | None = None

    def fails_as_it_is(
        self, expressions: Sequence[Expression], look_at: Callable[[Replay], None]
    ) -> bool:
        """The control. Without it, a clean replay would prove nothing."""
        self._clock.before_replay()
        with self._scene.played(None, Several(tuple(e.probe for e in expressions))) as (
            replay,
            sandbox,
        ):
            result = read(self._scene, replay, sandbox)
            look_at(replay)
        if replay.lost:
            return False
        return not result.is_clean if self._scene.raises else not (result.is_clean or result.error)

    def run(self, trials: Trials, plan: Plan, spell: Callable[[Remedy], Treatment | None]) -> None:
        def attempt(remedy: Remedy) -> Trial | None:
            treatment = spell(remedy)
            if treatment is None or any(t.summary == treatment.summary for t in trials.done):
                return None
            self._clock.before_replay()
            try:
                with self._scene.played(None, treatment.change) as (replay, sandbox):
                    result = read(self._scene, replay, sandbox)
            except Unfit as unfit:
                self._scene.recorder.process.gap(f"a remedy, as {unfit}")
                return None
            if result.error and isinstance(treatment.change, KeepRows):
                return None  # The tape holds the batch's size as a number; the program need not.
            trials.treatments[remedy] = treatment
            is_comparable = result.is_clean and treatment.lasts
            return Trial(
                remedy=remedy,
                summary=treatment.summary,
                edits=treatment.edits,
                result=result,
                usual_norm=self._usual_norm,
                usual_loss=self._usual_loss and max(1.0, self._usual_loss),
                change=self._change_by(treatment.change) if is_comparable else None,
            )

        trials.climb(plan, attempt)

    def _change_by(self, change: Change) -> float | None:
        try:
            self._baseline = self._baseline or self._healthy_values(Change())
            treated = self._baseline and self._healthy_values(change)
        except (OutOfTime, Unfit):
            return None
        if not (self._baseline and treated):
            self._healthy = self._healthy if self._baseline else None
            return None
        return max(map(_distance, self._baseline, treated))

    def _healthy_values(self, change: Change) -> list[list[Tensor]] | None:
        if self._healthy is None:
            return None
        self._clock.before_replay()
        with self._healthy.played(None, change) as (replay, sandbox):
            if replay.lost or not read(self._healthy, replay, sandbox).is_clean:
                return None
            return [_losses(self._healthy, replay), _gradients(sandbox)]


def read(scene: Scene, replay: Replay, sandbox: Sandbox) -> Result:
    if replay.error is not None:
        return Result(error=type(replay.error).__name__)
    losses = _losses(scene, replay)
    if any(map(values.kinds_in, losses)):
        return Result(spoiled="loss")
    if scene.has_gradients:
        norm = values.exact_norm(_gradients(sandbox))
        loss = sum(loss.item() for loss in losses) if losses else None
        return (
            Result(loss=loss, gradient_norm=norm)
            if math.isfinite(norm)
            else Result(spoiled="gradient")
        )
    damaged = scene.damaged(replay, sandbox)
    for tensor in damaged:
        # In an array, minus infinity is a masked score.
        if set(values.kinds_in(tensor)) - ({values.MINUS_INF} if tensor.numel() > 1 else set()):
            return Result(spoiled="result")
    is_loss = len(damaged) == 1 and damaged[0].numel() == 1 and damaged[0].requires_grad
    return Result(loss=damaged[0].item() if is_loss else None)


def _losses(scene: Scene, replay: Replay) -> list[Tensor]:
    made = (replay.made(ref) for ref in scene.losses)
    return [loss.detach() for loss in made if loss is not None and loss.numel() == 1]


def _gradients(sandbox: Sandbox) -> list[Tensor]:
    return [leaf.grad for leaf in sandbox.leaves if leaf.grad is not None]


def _distance(before: list[Tensor], after: list[Tensor]) -> float:
    if [tensor.shape for tensor in before] != [tensor.shape for tensor in after]:
        return math.inf
    with torch.no_grad():
        moved = values.exact_norm(a.float() - b.float() for a, b in zip(before, after, strict=True))
    return moved / (values.exact_norm(before) or 1.0)
