"""Weights that a bad update has ruined, until the program replaces them or lets them go."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from firstfault.findings import Finding, Severity
from firstfault.watched.audit_schedule import is_sampled
from firstfault.watched.history import History
from firstfault.watched.process import Process
from firstfault.watched.verdicts import Verdicts

_FREE_MESSAGES = 4  # Of one finding's recoveries; then ever fewer.
_PROMPTLY = 2  # Updates. A program that tests its loss has met the NaN by then.
_RANGE_TESTED = 100  # A warm-up may climb as far, but nobody then throws its weights away.
_GRAVITY = (Severity.NOTE, Severity.WARNING, Severity.ERROR)


class Probes(NamedTuple):
    """What an adapter can tell of a weight."""

    is_spoiled: Callable[[Any], bool]
    norm: Callable[[Any], float]
    was_initialised: Callable[[Any], bool] = lambda _: False  # By its last write.


@dataclass
class _Record:
    """What has become of the ruins that one finding stands for."""

    finding: Finding
    open: dict[_Ruin, Severity] = field(default_factory=dict)
    settled: Severity = Severity.NOTE  # The gravest of those whose model is gone.
    recoveries: int = 0
    recovery: str = ""  # The latest.
    told: Severity = Severity.ERROR

    @property
    def severity(self) -> Severity:
        return max([self.settled, *self.open.values()], key=_GRAVITY.index)


@dataclass(eq=False)
class _Ruin:
    history: History
    record: _Record | None  # None where it only followed from another.
    step: int
    weights: list[weakref.ref[Any]] = field(default_factory=list)  # Those that are not finite.


class Ruins:
    def __init__(self, process: Process, verdicts: Callable[[], Verdicts], probes: Probes) -> None:
        self._process, self._verdicts, self._probes = process, verdicts, probes
        self._ruins: dict[History, _Ruin] = {}
        self._records: dict[str, _Record] = {}
        self.ever = False
        process.on_fork.append(self._records.clear)

    def __contains__(self, history: History) -> bool:
        """Ruined, or restored and not yet trained again."""
        return history in self._ruins

    def in_trial(self, trial: int) -> bool:
        return any(history.ruined and history.trial == trial for history in self._ruins)

    def before_first_update(self, history: History, trained: Iterable[Any]) -> None:
        if (weight := next(iter(trained), None)) is not None:
            history.start = (weakref.ref(weight), self._probes.norm(weight))

    def add(self, history: History, finding: Finding | None) -> None:
        """Its bad update goes ahead. `finding` is as it was published."""
        record = self._records.setdefault(finding.id, _Record(finding)) if finding else None
        if earlier := self._ruins.get(history):
            if record and earlier.record is record and not history.ruined:  # As it was last time.
                record.open[earlier] = Severity.NOTE
            self._close(earlier)
        self.refresh()
        ruin = self._ruins[history] = _Ruin(history, record, history.step)
        history.ruined = self.ever = True
        if record:
            record.open[ruin] = Severity.ERROR
            self._tell(record)

    def after_update(self, history: History, weights: Iterable[Any], *, was_clean: bool) -> None:
        """Give the weights smallest first: the first that is not finite is checked often."""
        ruin = self._ruins.get(history)
        if ruin is None or (history.ruined and ruin.weights):
            return
        spoiled = list(filter(self._probes.is_spoiled, weights))
        if was_clean and not spoiled:
            history.ruined = False
            deed = f"trained on with finite weights from step {history.step}"
            self._recovered(ruin, deed, Severity.NOTE)
            self._close(ruin)
        elif history.ruined:
            ruin.weights = [*map(weakref.ref, spoiled)]

    def holds(self, weight: object) -> bool:
        return any(ref() is weight for ruin in self._ruins.values() for ref in ruin.weights)

    def refresh(self, trial: int | None = None) -> None:
        """See which weights the program has replaced or dropped, in one trial or in all."""
        located = (ruin for ruin in self._ruins.values() if ruin.weights)
        for ruin in [ruin for ruin in located if trial in (None, ruin.history.trial)]:
            alive = (weight for ref in ruin.weights if (weight := ref()) is not None)
            if all(ref() is None for ref in ruin.weights):
                ruin.history.ruined = False
                self._close(ruin)
            elif ruin.history.ruined and not any(map(self._probes.is_spoiled, alive)):
                ruin.history.ruined = False
                is_meant = _is_range_test(ruin.history)
                deed = "put finite weights back" + ", after a test of rising rates" * is_meant
                if is_meant or not self._is_next_training(ruin):
                    self._recovered(ruin, deed, Severity.NOTE if is_meant else Severity.WARNING)

    def _is_next_training(self, ruin: _Ruin) -> bool:
        """A loop over folds trains on with NaNs, and then begins anew. That mends nothing."""
        start = ruin.history.start
        if not start or ruin.history.step <= ruin.step + _PROMPTLY:
            return False
        weight, probes = start[0](), self._probes
        if weight is None or not self.holds(weight):
            return False
        return probes.was_initialised(weight) or probes.norm(weight) == start[1]

    def forget_tensors(self) -> None:
        for ruin in self._ruins.values():
            ruin.weights = []

    def finish(self) -> None:
        self.refresh()
        for record in self._records.values():
            self._tell(record, finally_=True)

    def _recovered(self, ruin: _Ruin, deed: str, severity: Severity) -> None:
        if (record := ruin.record) is None:
            return
        is_news = record.open[ruin] is Severity.ERROR
        record.open[ruin], record.recovery = severity, deed
        record.recoveries += is_news
        if is_news and is_sampled(record.recoveries, _FREE_MESSAGES):
            self._process.channel.send("message", text=f"recovered for now: the program {deed}")
        self._tell(record)

    def _close(self, ruin: _Ruin) -> None:
        del self._ruins[ruin.history]
        if record := ruin.record:
            record.settled = max(record.settled, record.open.pop(ruin), key=_GRAVITY.index)

    def _tell(self, record: _Record, *, finally_: bool = False) -> None:
        """A loop that rolls back may do so a million times, and is not told of each."""
        is_due = finally_ or record.told is not Severity.ERROR
        if not record.recoveries or not (is_due or is_sampled(record.recoveries, _FREE_MESSAGES)):
            return
        finding, record.told = record.finding, record.severity
        went_ahead = (finding.aftermath or "").partition("\n")[0]
        if record.severity is Severity.ERROR:
            times = "once" if record.recoveries == 1 else f"{record.recoveries} times"
            aftermath = f"{finding.aftermath}\nThe program recovered {times}, but not for good."
        else:
            aftermath = f"{went_ahead} The program recovered: it {record.recovery}."
        self._verdicts().amend(replace(finding, severity=record.severity, aftermath=aftermath))


def _is_range_test(history: History) -> bool:
    rates = [record.get("rate") or 0.0 for record in history.history]
    is_rising = all(earlier <= later for earlier, later in pairwise(rates))
    return bool(rates) and is_rising and rates[-1] >= _RANGE_TESTED * rates[0] > 0
