"""Weights that a bad update has ruined, until the program replaces them or lets them go."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from firstfault.findings import Finding, Severity
from firstfault.training.adapter import Weights
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.history import History
from firstfault.training.run import Run

_FREE_MESSAGES = 4  # Of one finding's recoveries; then ever fewer.
_PROMPTLY = 2  # Updates. A program that tests its loss has met the NaN by then.
_RANGE_TESTED = 100  # A warm-up may climb as far, but nobody then throws its weights away.
_GRAVITY = (Severity.NOTE, Severity.WARNING, Severity.ERROR)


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
    def __init__(self, run: Run, weights: Weights) -> None:
        self._run, self._weights = run, weights
        self._ruins: dict[History, _Ruin] = {}
        self._records: dict[str, _Record] = {}
        self._ruined_as = 0  # The last time, on the adapter's clock.
        self.ever = False
        run.process.on_fork.append(self._records.clear)

    def __contains__(self, history: History) -> bool:
        """Ruined, or restored and not yet trained again."""
        return history in self._ruins

    def in_trial(self, trial: int) -> bool:
        return any(history.ruined and history.trial == trial for history in self._ruins)

    def in_this_trial(self) -> bool:
        self.refresh(self._run.sweep.trial)
        return self.in_trial(self._run.sweep.trial)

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
            record.open[ruin], self._ruined_as = Severity.ERROR, self._weights.now()
            self._tell(record)

    def after_update(self, history: History, weights: Sequence[Any], *, was_clean: bool) -> None:
        ruin = self._ruins.get(history)
        if ruin is None:
            return
        known = ruin.weights[0]() if ruin.weights else None
        if history.ruined and any(weight is known for weight in weights):
            return
        with self._weights.unrecorded():
            # Smallest first, as the first that is not finite is checked often.
            spoiled = [
                w for w in sorted(weights, key=self._weights.size) if self._is_bad(history, w)
            ]
        if was_clean and not spoiled:
            history.ruined = False
            recovery = f"trained on with finite weights from step {history.step}"
            self._recovered(ruin, recovery, Severity.NOTE)
            self._close(ruin)
        elif history.ruined:
            ruin.weights = [*map(weakref.ref, spoiled)]

    def _is_bad(self, history: History, weight: Any) -> bool:
        """An infinity that was there before is meant to be."""
        kinds = self._weights.kinds_in(weight)
        return "nan" in kinds or (bool(kinds) and id(weight) not in history.tolerated)

    def includes(self, weight: Any, created_as: int | None) -> bool:
        """Whether it is ruined, or a copy of one that is. With None, it was loaded or trained."""
        kinds = self._weights.kinds_in(weight)
        if not kinds or self._holds(weight):
            return bool(kinds)
        return "nan" in kinds and (created_as is None or created_as <= self._ruined_as)

    def _holds(self, weight: object) -> bool:
        return any(ref() is weight for ruin in self._ruins.values() for ref in ruin.weights)

    def refresh(self, trial: int | None = None) -> None:
        """See which weights the program has replaced or dropped, in one trial or in all."""
        located = (ruin for ruin in self._ruins.values() if ruin.weights)
        for ruin in [ruin for ruin in located if trial in (None, ruin.history.trial)]:
            with self._weights.unrecorded():
                self._look_at(ruin)

    def _look_at(self, ruin: _Ruin) -> None:
        alive = (weight for ref in ruin.weights if (weight := ref()) is not None)
        if all(ref() is None for ref in ruin.weights):
            ruin.history.ruined = False
            self._close(ruin)
        elif ruin.history.ruined and not any(map(self._weights.kinds_in, alive)):
            ruin.history.ruined = False
            is_meant = _is_range_test(ruin.history)
            recovery = "put finite weights back" + ", after a test of rising rates" * is_meant
            if is_meant or not self._is_next_training(ruin):
                self._recovered(ruin, recovery, Severity.NOTE if is_meant else Severity.WARNING)

    def _is_next_training(self, ruin: _Ruin) -> bool:
        """A loop over folds trains on with NaNs, and then begins anew. That mends nothing."""
        start = ruin.history.start
        if not start or ruin.history.step <= ruin.step + _PROMPTLY:
            return False
        weight = start[0]()
        if weight is None or not self._holds(weight):
            return False
        return self._weights.was_initialised(weight) or self._weights.norm(weight) == start[1]

    def forget_tensors(self) -> None:
        for ruin in self._ruins.values():
            ruin.weights = []

    def finish(self) -> None:
        self.refresh()
        for record in self._records.values():
            self._tell(record, finally_=True)

    def _recovered(self, ruin: _Ruin, recovery: str, severity: Severity) -> None:
        if (record := ruin.record) is None:
            return
        is_news = record.open[ruin] is Severity.ERROR
        record.open[ruin], record.recovery = severity, recovery
        record.recoveries += is_news
        if is_news and is_sampled(record.recoveries, _FREE_MESSAGES):
            self._run.process.say(f"recovered for now: the program {recovery}")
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
        self._run.reporter.amend(replace(finding, severity=record.severity, aftermath=aftermath))


def _is_range_test(history: History) -> bool:
    rates = [summary.rate or 0.0 for summary in history.summaries]
    is_rising = all(earlier <= later for earlier, later in pairwise(rates))
    return bool(rates) and is_rising and rates[-1] >= _RANGE_TESTED * rates[0] > 0
