"""Runs the checks on the updates that the audit schedule picks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Listening
from firstfault.frameworks.paddle.audit.clipping import Clipping
from firstfault.frameworks.paddle.audit.decay import Decay
from firstfault.frameworks.paddle.audit.gradients import EmptyLoss, Gradients, StaleSums
from firstfault.frameworks.paddle.audit.losses import Losses
from firstfault.frameworks.paddle.audit.orphans import Orphans
from firstfault.frameworks.paddle.audit.schedules import Schedules
from firstfault.frameworks.paddle.audit.settings import Settings
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.training.run import Run

_CHECKS = (Clipping, Decay, Settings, Schedules, Orphans, Gradients, EmptyLoss, StaleSums, Losses)


class Auditor(AuditContext):
    def __init__(self, run: Run, recorder: Recorder, program: Program) -> None:
        super().__init__(run, recorder, program)
        self.rules = {rule for kind in _CHECKS for rule in kind.rules}
        self._enlist(kind(self) for kind in _CHECKS)
        self._audited: Update | None = None
        self._newest_as = 0

    def listeners(self) -> Iterator[Listening]:
        for check in self._checks:
            for owner, name, listener in check.listeners():
                yield owner, name, functools.partial(self._tell, check, listener)

    def on_optimizer(self, optimizer: Any) -> None:
        self._newest_as = self.recorder.serial
        self.schedule.changed(len(self.program.optimizers), is_new_run=True)
        self._tell_all("on_optimizer", optimizer)

    def before_subtraction(self, call: Call, args: Any) -> None:
        if self.schedule.is_due and call.grad:
            self._tell_all("before_subtraction", call, args)

    def before_backward(self, call: Call) -> None:
        if self.schedule.is_due:
            self._tell_all("before_backward", call)

    def before_update(self, update: Update, listening: ExitStack) -> None:
        if self.schedule.is_due:
            self._audited = update
            self._tell_all("before_update", update, listening)

    def after_update(self, update: Update) -> None:
        audited, self._audited = self._audited, None
        if update is audited and not update.dropped:
            self._tell_all("after_update", update)
        self.schedule.advance(len(self.program.optimizers))

    def finish(self) -> None:
        self._tell_all("finish")

    @property
    def _is_mute(self) -> bool:
        """From a ruin until the program recovers, or makes its next optimizer."""
        latest = self.run.latest
        return latest is not None and latest.ruined and latest.created_as >= self._newest_as

    def _tell_all(self, event: str, *details: Any) -> None:
        for check in self._checks:
            self._tell(check, getattr(check, event), *details)

    def _tell(self, check: Check, listener: Callable[..., None], *details: Any) -> None:
        if not self._is_mute:
            self._each(lambda _: listener(*details), [check])
