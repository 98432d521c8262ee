"""Replay the failing step with one remedy at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.fixes.changes import KeepRows, PreparedFix, Several
from firstfault.frameworks.torch.fixes.numeric import Expression
from firstfault.frameworks.torch.fixes.rewriting import Rewrite
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory
from firstfault.frameworks.torch.replay import plan as plans
from firstfault.frameworks.torch.replay.plan import ReplayPlan
from firstfault.frameworks.torch.replay.playback import Change, Replay
from firstfault.frameworks.torch.replay.running import Unfit
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.observations.candidates import CandidateFix, Plan, Result, Trial
from firstfault.rules import proof
from firstfault.training.trials import Clock, OutOfTime, climb


@dataclass
class Trials:
    done: list[Trial] = field(default_factory=list)
    prepared_fixes: dict[CandidateFix, PreparedFix] = field(default_factory=dict)

    def climb(self, plan: Plan, attempt: Callable[[CandidateFix], Trial | None]) -> None:
        for trial in climb(plan, attempt):  # One by one, as time may run out.
            self.done.append(trial)

    def rewrites(self) -> list[Change]:
        changes = (prepared.change for prepared in self.prepared_fixes.values())
        return [change for change in changes if isinstance(change, Rewrite | Several)]

    def forget_rewrites(self) -> None:
        """They are about to be tried again, in more places."""
        stale = set(map(id, self.rewrites()))
        self.prepared_fixes = {
            r: t for r, t in self.prepared_fixes.items() if id(t.change) not in stale
        }
        self.done = [trial for trial in self.done if trial.candidate in self.prepared_fixes]

    @property
    def fix(self) -> PreparedFix | None:
        chosen = proof.best(self.done)
        return self.prepared_fixes.get(chosen.candidate) if chosen else None


class StepBench:
    def __init__(
        self, replay_plan: ReplayPlan, history: OptimizerHistory | None, clock: Clock
    ) -> None:
        self._replay_plan = replay_plan
        self._clock = clock
        self._usual_norm = (
            history.usual("gradient_norm") if history and replay_plan.has_gradients else None
        )
        self._usual_loss = history.usual("loss") if history else None
        self._healthy = plans.before(replay_plan.replayer)
        self._baseline: list[list[Tensor]] | None = None

    def fails_as_it_is(
        self, expressions: Sequence[Expression], look_at: Callable[[Replay], None]
    ) -> bool:
        """The control. Without it, a clean replay would prove nothing."""
        self._clock.before_replay()
        with self._replay_plan.played(None, Several(tuple(e.probe for e in expressions))) as (
            replay,
            sandbox,
        ):
            result = read(self._replay_plan, replay, sandbox)
            look_at(replay)
        if replay.lost:
            return False
        return (
            not result.is_clean
            if self._replay_plan.raises
            else not (result.is_clean or result.error)
        )

    def run(
        self, trials: Trials, plan: Plan, spell: Callable[[CandidateFix], PreparedFix | None]
    ) -> None:
        def attempt(candidate: CandidateFix) -> Trial | None:
            prepared = spell(candidate)
            if prepared is None or any(t.summary == prepared.summary for t in trials.done):
                return None
            self._clock.before_replay()
            try:
                with self._replay_plan.played(None, prepared.change) as (replay, sandbox):
                    result = read(self._replay_plan, replay, sandbox)
            except Unfit as unfit:
                self._replay_plan.replayer.process.not_checked(f"a remedy, as {unfit}")
                return None
            if result.error and isinstance(prepared.change, KeepRows):
                return None  # The tape holds the batch's size as a number; the program need not.
            trials.prepared_fixes[candidate] = prepared
            is_comparable = result.is_clean and prepared.lasts
            return Trial(
                candidate=candidate,
                summary=prepared.summary,
                edits=prepared.edits,
                result=result,
                usual_norm=self._usual_norm,
                usual_loss=self._usual_loss and max(1.0, self._usual_loss),
                change=self._change_by(prepared.change) if is_comparable else None,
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


def read(replay_plan: ReplayPlan, replay: Replay, sandbox: Sandbox) -> Result:
    if replay.error is not None:
        return Result(error=type(replay.error).__name__)
    losses = _losses(replay_plan, replay)
    if any(map(values.kinds_in, losses)):
        return Result(spoiled="loss")
    if replay_plan.has_gradients:
        norm = values.exact_norm(_gradients(sandbox))
        loss = sum(loss.item() for loss in losses) if losses else None
        return (
            Result(loss=loss, gradient_norm=norm)
            if math.isfinite(norm)
            else Result(spoiled="gradient")
        )
    damaged = replay_plan.damaged(replay, sandbox)
    for tensor in damaged:
        # In an array, minus infinity is a masked score.
        if set(values.kinds_in(tensor)) - ({values.MINUS_INF} if tensor.numel() > 1 else set()):
            return Result(spoiled="result")
    is_loss = len(damaged) == 1 and damaged[0].numel() == 1 and damaged[0].requires_grad
    return Result(loss=damaged[0].item() if is_loss else None)


def _losses(replay_plan: ReplayPlan, replay: Replay) -> list[Tensor]:
    made = (replay.made(ref) for ref in replay_plan.losses)
    return [loss.detach() for loss in made if loss is not None and loss.numel() == 1]


def _gradients(sandbox: Sandbox) -> list[Tensor]:
    return [leaf.grad for leaf in sandbox.leaves if leaf.grad is not None]


def _distance(before: list[Tensor], after: list[Tensor]) -> float:
    if [tensor.shape for tensor in before] != [tensor.shape for tensor in after]:
        return math.inf
    with torch.no_grad():
        moved = values.exact_norm(a.float() - b.float() for a, b in zip(before, after, strict=True))
    return moved / (values.exact_norm(before) or 1.0)
