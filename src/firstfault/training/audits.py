"""What every adapter's audit does with its checks: run each alone, and pass on what it finds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from firstfault.findings import Finding, Severity
from firstfault.training.audit_schedule import AuditSchedule
from firstfault.training.run import Run
from firstfault.watched import events
from firstfault.watched.process import is_for_the_program

_MOST_KEYS = 256  # A program has a few dozen lines and models; generated code has no end of them.
_REVISED = "This replaces the earlier finding, with the figures of a later step."


class _Check(Protocol):
    rules: tuple[str, ...]


C = TypeVar("C", bound=_Check)


class Audits(Generic[C]):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.schedule = AuditSchedule()
        self._checks: list[C] = []
        self._checked: set[str] = set()
        self._met: set[tuple[int, object]] = set()
        run.process.on_fork.append(self._checked.clear)

    def say(self, finding: Finding | None, *, revised: bool = False) -> bool:
        if finding is None:
            return False
        reporter = self.run.reporter
        if finding.severity is Severity.NOTE:
            reporter.note(finding)
        elif revised or not reporter.knows(finding.id):
            reporter.publish(finding, _REVISED if revised else None, revised=revised)
        return True

    def checked(self, *rules: str) -> None:
        for rule in set(rules) - self._checked:
            self._checked.add(rule)
            self.run.process.channel.send(events.Checked(rule))

    def is_first(self, check: C, key: object) -> bool:
        """True once for each check and key, up to a limit."""
        count = len(self._met)
        if count < _MOST_KEYS:
            self._met.add((id(check), key))
        return len(self._met) > count

    def give_up(self, error: Exception, checks: Sequence[C]) -> None:
        self.run.process.report_failure(error, [rule for check in checks for rule in check.rules])
        self._checks = [check for check in self._checks if check not in checks]

    def _enlist(self, checks: Iterable[C]) -> None:
        ignored = set(self.run.settings.ignored)
        self._checks = [c for c in checks if not c.rules or not ignored.issuperset(c.rules)]

    def _each(self, event: Callable[[C], None], chosen: Sequence[C] | None = None) -> None:
        """A check that raises is switched off alone."""
        for check in self._checks if chosen is None else filter(self._checks.__contains__, chosen):
            try:
                event(check)
            except Exception as error:
                if is_for_the_program(error):
                    raise
                self.give_up(error, [check])
