"""Runs the checks on the updates that the audit schedule picks."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from firstfault.findings import Finding, Severity
from firstfault.frameworks.paddle.audit.check import Check, Listening
from firstfault.frameworks.paddle.audit.clipping import Clipping
from firstfault.frameworks.paddle.audit.decay import Decay
from firstfault.frameworks.paddle.audit.gradients import EmptyLoss, Gradients, StaleSums
from firstfault.frameworks.paddle.audit.losses import Losses
from firstfault.frameworks.paddle.audit.orphans import Orphans
from firstfault.frameworks.paddle.audit.schedules import Schedules
from firstfault.frameworks.paddle.audit.settings import Settings
from firstfault.frameworks.paddle.ledger import Update
from firstfault.frameworks.paddle.tape import Call
from firstfault.watched.audit_schedule import AuditSchedule
from firstfault.watched.process import raised_by_signal_handler

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.watcher import Watcher

_CHECKS = (Clipping, Decay, Settings, Schedules, Orphans, Gradients, EmptyLoss, StaleSums, Losses)


class Auditor:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.schedule = AuditSchedule()
        self.rules = {rule for kind in _CHECKS for rule in kind.rules}
        ignored = set(watcher.process.settings.ignored)
        self._checks = [kind(self) for kind in _CHECKS if not ignored.issuperset(kind.rules)]
        self._checked: set[str] = set()
        self._audited: Update | None = None
        self._newest_as = 0

    def listeners(self) -> Iterator[Listening]:
        for check in self._checks:
            for owner, name, listener in check.listeners():
                yield owner, name, functools.partial(self._tell, check, listener)

    def say(self, finding: Finding | None) -> bool:
        if finding is None:
            return False
        verdicts = self.watcher.verdicts
        if finding.severity is Severity.NOTE:
            verdicts.note(finding)
        elif not verdicts.knows(finding.id):
            verdicts.publish(finding)
        return True

    def checked(self, *rules: str) -> None:
        for rule in set(rules) - self._checked:
            self._checked.add(rule)
            self.watcher.process.channel.send("checked", rule=rule)

    def on_optimizer(self, optimizer: Any) -> None:
        self._newest_as = self.watcher.recorder.serial
        self.schedule.changed(len(self.watcher.updates.ledgers), is_new_run=True)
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
        self.schedule.advance(len(self.watcher.updates.ledgers))

    def after_fork(self) -> None:
        self._checked.clear()

    def finish(self) -> None:
        self._tell_all("finish")

    @property
    def _is_mute(self) -> bool:
        """From a ruin until the program recovers, or makes its next optimizer."""
        latest = self.watcher.updates.latest
        return latest is not None and latest.ruined and latest.created_as >= self._newest_as

    def _tell_all(self, event: str, *details: Any) -> None:
        for check in self._checks:
            self._tell(check, getattr(check, event), *details)

    def _tell(self, check: Check, listener: Callable[..., None], *details: Any) -> None:
        if check not in self._checks or self._is_mute:
            return
        try:
            listener(*details)
        except Exception as error:
            if raised_by_signal_handler(error.__traceback__):
                raise
            self._checks = [other for other in self._checks if other is not check]
            self.watcher.process.channel.send(
                "check-failed",
                rules=check.rules,
                error=type(error).__name__,
                details=traceback.format_exc(),
            )
