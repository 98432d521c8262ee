"""What every adapter's audit does with its checks: run each alone, and pass on what it finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from firstfault.findings import Finding, Location, Severity
from firstfault.observations.dialect import Dialect
from firstfault.training.adapter import U
from firstfault.training.audit_schedule import AuditSchedule
from firstfault.training.history import History
from firstfault.training.run import Run
from firstfault.watched import events, isolation, sites
from firstfault.watched.identity import IdentityMap
from firstfault.watched.process import is_for_the_program

Norms = dict[int, float]  # Of the gradients that there are, by the parameter's id.
Result = TypeVar("Result")

_MOST_KEYS = 256  # A program has a few dozen lines and models; generated code has no end of them.
_HANG_S = 30.0  # Only against a function of the user's that hangs; the work is bounded by a count.
_REVISED = "This replaces the earlier finding, with the figures of a later step."


class Framework(NamedTuple):
    """What the core's checks ask of an adapter. Optimizers and parameters are opaque to them."""

    dialect: Dialect
    optimizers: IdentityMap[Any]  # The history of each.
    parameters_of: Callable[[Any], Sequence[Any]]
    rate_of: Callable[[Any], float | None]
    labels: Callable[[list[Any]], tuple[str, ...]]


@dataclass
class Step(Generic[U]):
    """An audited update, just before it is made."""

    update: U
    optimizer: Any
    parameters: list[Any]
    norms: Norms
    passes: Sequence[Any]  # The calls of backward that led to it, each with a `site`.
    reached: dict[int, Any] | None = None  # The leaves of those passes, if a trace saw them.

    @property
    def history(self) -> History:
        return self.update.history

    @property
    def location(self) -> Location | None:
        return sites.location_of(self.update.site)

    @property
    def created_at(self) -> Location | None:
        return sites.location_of(self.history.created_at)

    @property
    def backward_at(self) -> Location | None:
        return sites.location_of(self.passes[-1].site) if self.passes else None


class Check(Generic[U]):
    """Looks for one kind of silent fault. Each adapter adds events of its own."""

    rules: tuple[str, ...] = ()

    def __init__(self, audit: Audits[Any]) -> None:
        self.audit, self.run = audit, audit.run
        self._streaks: Counter[object] = Counter()

    def before_backward(self, call: Any) -> None: ...

    def before_update(self, step: Step[U]) -> None: ...

    def after_update(self, update: U) -> None: ...

    def on_new_run(self) -> None:
        """There is a new optimizer, and the same lines may now run another model."""

    def on_rest(self) -> None:
        """An audit is over, and nothing is seen until the next."""

    def finish(self) -> None:
        """The program has come to its end without an exception."""

    def _streak(self, key: object, seen: bool = True) -> int:
        """How many times in a row this has now been seen."""
        if seen:
            self._streaks[key] += 1
        else:
            self._streaks.pop(key, None)
        return self._streaks[key]


C = TypeVar("C", bound=Check[Any])


class Audits(Generic[C]):
    def __init__(self, run: Run, framework: Framework) -> None:
        self.run, self.framework = run, framework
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
        """True once in a run for each check and key, up to a limit."""
        count = len(self._met)
        if count < _MOST_KEYS:
            self._met.add((id(check), key))
        return len(self._met) > count

    def in_fork(self, subject: str, work: Callable[[], Result]) -> Result | None:
        """For a function of the user's, which may have effects."""
        try:
            if isolation.can_fork():
                return isolation.in_fork(self.run.process, work, _HANG_S)
        except isolation.IsolationError as error:
            self.run.process.not_checked(f"{subject}, as {error}")
        return None

    def give_up(self, error: Exception, checks: Sequence[C]) -> None:
        self.run.process.report_failure(error, [rule for check in checks for rule in check.rules])
        self._checks = [check for check in self._checks if check not in checks]

    def _enlist(self, checks: Iterable[C]) -> None:
        ignored = set(self.run.settings.ignored)
        self._checks = [c for c in checks if not c.rules or not ignored.issuperset(c.rules)]

    def _begin_run(self) -> None:
        self._met.clear()
        self._each(lambda check: check.on_new_run())

    def _each(self, event: Callable[[C], None], chosen: Sequence[C] | None = None) -> None:
        """A check that raises is switched off alone."""
        for check in self._checks if chosen is None else filter(self._checks.__contains__, chosen):
            try:
                event(check)
            except Exception as error:
                if is_for_the_program(error):
                    raise
                self.give_up(error, [check])
