"""Runs the checks on the updates that the audit schedule picks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from firstfault.findings import Finding
from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Listening, Step
from firstfault.frameworks.paddle.audit.clipping import Clipping
from firstfault.frameworks.paddle.audit.decay import Decay
from firstfault.frameworks.paddle.audit.gradients import Gradients, StaleSums, gradient_norms
from firstfault.frameworks.paddle.audit.lesson import chance_of
from firstfault.frameworks.paddle.audit.losses import Losses
from firstfault.frameworks.paddle.audit.orphans import Orphans
from firstfault.frameworks.paddle.audit.schedules import Schedules
from firstfault.frameworks.paddle.audit.settings import Settings
from firstfault.frameworks.paddle.audit.spikes import Spikes
from firstfault.frameworks.paddle.base import private
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.training.checks import curves
from firstfault.training.history import History
from firstfault.training.learning import trends
from firstfault.training.run import Run


class Curves(curves.Curves, Check):
    def __init__(self, audit: AuditContext, schedules: Schedules, spikes: Spikes) -> None:
        super().__init__(audit, schedules)
        self._spikes = spikes

    def chance(self, history: History) -> float | None:
        return chance_of(self._spikes.latest_lessons(history))


class Auditor(AuditContext):
    def __init__(self, run: Run, recorder: Recorder, program: Program) -> None:
        super().__init__(run, recorder, program)
        schedules = Schedules(self)
        self._spikes = Spikes(self, schedules)
        self._curves = Curves(self, schedules, self._spikes)
        checks = [
            *(Clipping(self), Decay(self), Settings(self), schedules, Orphans(self)),
            *(Gradients(self), StaleSums(self), Losses(self), self._spikes, self._curves),
        ]
        self.rules = {rule for check in checks for rule in check.rules}
        self._enlist(checks)
        self._audited: Update | None = None
        self._newest_as = 0

    def listeners(self) -> Iterator[Listening]:
        for check in self._checks:
            for owner, name, listener in check.listeners():
                yield owner, name, functools.partial(self._tell, check, listener)

    def on_optimizer(self, optimizer: Any) -> None:
        self._newest_as = self.recorder.serial
        if self.schedule.changed(len(self.program.optimizers), is_new_run=True):
            self._begin_run()
        self._each(lambda check: check.on_optimizer(optimizer))

    def before_subtraction(self, call: Call, args: Any) -> None:
        if self.schedule.is_due and call.grad:
            self._each(lambda check: check.before_subtraction(call, args))

    def before_backward(self, call: Call) -> None:
        if self.schedule.is_due:
            self._each(lambda check: check.before_backward(call))

    def on_spike(self, update: Update) -> Finding | None:
        """The finding, if the update is to be dropped."""
        found: list[Finding | None] = [None]
        loss = update.summary.loss or 0.0
        self._each(lambda _: found.append(self._spikes.on_spike(update, loss)), [self._spikes])
        self._each(lambda _: self._curves.on_spike(update.history, loss), [self._curves])
        return found[-1]

    def before_update(self, update: Update, listening: ExitStack) -> None:
        if update.step >= update.history.next_ceiling:
            trends.renew_ceiling(update.history)
        if self.schedule.is_due and not update.dropped:
            self._audited, self._listening = update, listening
            held = private.parameters(update.optimizer)
            norms = gradient_norms(update.parameters)
            step = Step(update, update.optimizer, held, norms, update.passes)
            self._each(lambda check: check.before_update(step))

    def after_update(self, update: Update) -> None:
        audited, self._audited = self._audited, None
        was_due = self.schedule.is_due
        if update is audited and not update.dropped:
            self._each(lambda check: check.after_update(update))
        self.schedule.advance(len(self.program.optimizers))
        if was_due and not (self.schedule.is_due and update is audited):
            self._each(lambda check: check.on_rest())

    def finish(self) -> None:
        self._each(lambda check: check.finish())

    def _tell(self, check: Check, listener: Callable[..., None], *details: Any) -> None:
        self._each(lambda _: listener(*details), [check])

    def _each(self, event: Callable[[Check], None], chosen: Sequence[Check] | None = None) -> None:
        """Not from a ruin until the program recovers, or makes its next optimizer."""
        latest = self.run.latest
        if not (latest and latest.ruined and latest.created_as >= self._newest_as):
            super()._each(event, chosen)
