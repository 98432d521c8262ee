"""Learning-rate schedules: which optimizer they drive, and how often they are stepped."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from firstfault.findings import Finding, Location
from firstfault.observations.ineffective import MisdirectedSchedule, ScheduleRun, UnattachedSchedule
from firstfault.rules.ineffective import schedules as judges
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.audits import Audits, Check, Step
from firstfault.training.history import History
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

Shape = tuple[int | None, int | None]  # Where a schedule ends, and where its warm-up does.

_MOST_SCHEDULES = 64  # A cap on memory, for a sweep.
_IDLE_UPDATES = 8  # As many as the first audit sees.
_TENTH = 0.1001  # With room for rounding.
_COLLAPSED = 1e-4  # Of the highest rate: where the finding says "a ten-thousandth".
_LONGEST_PROBE = 200_000  # Calls of the user's function; a cap on time.


class Clock(NamedTuple):
    """How far the program had come."""

    updates: int  # Of the schedule's optimizer.
    all_updates: int
    batches: int
    epochs: Counter[Any]


@dataclass(eq=False)
class Schedule:
    run: ScheduleRun  # What was known at its creation.
    counts_steps: bool  # And is neither told its position, nor resumed.
    created_as: int = 0  # On the clock of `History.created_as`, if it is built for one optimizer.
    is_given: bool = False  # To an optimizer.
    optimizer: Callable[[], Any] = lambda: None  # A weak reference to that one.
    history: History | None = None
    start: Clock = field(default_factory=lambda: Clock(0, 0, 0, Counter()))
    latest: Clock | None = None  # When it was last stepped after an update of its optimizer.
    start_rate: float | None = None  # As the history has it.
    steps: int = 0
    idle_steps: int = 0  # Since `latest`.
    rate: float = 0.0
    highest: float = 0.0
    tenth_since: int | None = None
    collapsed_since: int | None = None
    moved_at: int | None = None  # All updates so far, when its rate first changed.
    stepped_at: Location | None = None
    is_probed: bool = False
    is_said: bool = False


class Schedules(Check[Any]):
    rules = ("ineffective/schedule",)

    def __init__(self, audit: Audits[Any]) -> None:
        super().__init__(audit)
        self._by_scheduler: IdentityMap[Schedule] = IdentityMap()
        self._schedules: list[Schedule] = []

    def add(self, scheduler: Any, rate: float, *, counts_steps: bool, **settings: Any) -> Schedule:
        run = ScheduleRun(
            kind=type(scheduler).__name__,
            steps=0,
            updates=0,
            batches=0,
            rate=rate,
            highest=rate,
            created_at=sites.location_of(sites.here()),
            dialect=self.audit.framework.dialect,
            **settings,
        )
        schedule = Schedule(run, counts_steps, rate=rate)
        self._schedules = [*self._schedules[-_MOST_SCHEDULES:], schedule]
        return self._by_scheduler.put(scheduler, schedule)

    def attach(self, schedule: Schedule, history: History, rate: float | None) -> None:
        """It drives this optimizer from now on."""
        schedule.is_given = True
        schedule.history = history
        schedule.start_rate = rate
        schedule.start = self._now(history)
        schedule.highest = schedule.rate

    def stepped(
        self, scheduler: Any, rate: float, position: float, function: Callable[[int], float] | None
    ) -> None:
        """`position` is its own count of steps. `function` gives a shape that no setting shows."""
        schedule = self._by_scheduler.get(scheduler)
        if schedule is None or schedule.is_said:
            return
        schedule.steps += 1
        schedule.idle_steps += 1
        schedule.counts_steps &= position <= schedule.steps + 1
        schedule.rate, schedule.highest = rate, max(rate, schedule.highest)
        if schedule.moved_at is None and rate != schedule.run.rate:
            schedule.moved_at = self.audit.schedule.updates
        if history := schedule.history:
            now = history.step - schedule.start.updates
            highest = schedule.highest
            schedule.tenth_since = _since(schedule.tenth_since, now, rate <= _TENTH * highest)
            is_collapsed = rate <= _COLLAPSED * highest
            schedule.collapsed_since = _since(schedule.collapsed_since, now, is_collapsed)
            if history.step != (schedule.latest or schedule.start).updates:
                schedule.latest, schedule.idle_steps = self._now(history), 0
        if is_sampled(schedule.steps, 1):
            schedule.stepped_at = sites.location_of(sites.here())
            if function and not schedule.is_probed:
                self._probe(schedule, function)
            self._judge(schedule, finished=False)

    def schedulers_of(self, history: History) -> list[Any]:
        return [one for one, schedule in self._by_scheduler.items() if schedule.history is history]

    def of(self, history: History) -> ScheduleRun | None:
        """The latest schedule that drives this optimizer."""
        return next((s.run for s in reversed(self._schedules) if s.history is history), None)

    def drives(self, optimizer: Any) -> bool:
        return any(schedule.optimizer() is optimizer for schedule in self._schedules)

    def before_update(self, step: Step[Any]) -> None:
        number = step.update.step
        key = (step.history.created_as, number.bit_length())
        if number >= _IDLE_UPDATES and self.audit.is_first(self, key):
            self._review(finished=False)

    def finish(self) -> None:
        self._review(finished=True)

    def _review(self, *, finished: bool) -> None:
        for schedule in self._schedules:
            self._judge(schedule, finished=finished)

    def _others_epochs(self, history: Any) -> Counter[Any]:
        """The epochs that were over at this optimizer's first update."""
        return Counter()

    def _now(self, history: History) -> Clock:
        counts = self.run.epochs.counts.copy()
        all_updates = self.audit.schedule.updates
        return Clock(history.step, all_updates, self.run.backward_passes, counts)

    def _probe(self, schedule: Schedule, function: Callable[[int], float]) -> None:
        """Only one that is out of step with the updates is worth a fork."""
        updates = schedule.history.step - schedule.start.updates if schedule.history else 0
        batches = self.run.backward_passes - schedule.start.batches
        if updates and (batches >= 2 * schedule.steps or schedule.steps > 2 * updates):
            schedule.is_probed = True
            work = functools.partial(shape_of, function)
            if shape := self.audit.in_fork("the length of a learning-rate schedule", work):
                schedule.run = replace(schedule.run, horizon=shape[0], warm_up=shape[1])

    def _judge(self, schedule: Schedule, *, finished: bool) -> None:
        if schedule.is_said:
            return
        self.audit.checked(*self.rules)
        if history := schedule.history:
            finding = self._misdirected(schedule, history, finished)
            finding = finding or self._out_of_step(schedule, history, finished)
        else:
            finding = self._unattached(schedule)
        schedule.is_said = self.audit.say(finding)

    def _out_of_step(self, schedule: Schedule, history: History, finished: bool) -> Finding | None:
        others = [s for s in self._schedules if s is not schedule and s.history is history]
        # Schedules that share an optimizer each cover a part of the run.
        if schedule.steps:
            is_covered = bool(others) and schedule.collapsed_since is None
        else:
            is_covered = any(other.steps for other in others)
        if is_covered or not schedule.counts_steps:
            return None
        start = schedule.start
        end = schedule.latest if history is not self.run.latest else None
        end = end or self._now(history)
        updates = history.step - start.updates
        # Where optimizers take turns, each has at most half the updates, and not all the batches.
        takes_turns = end.all_updates - start.all_updates >= 2 * updates - 1 > 1
        rates = {past.rate for past in history.summaries if past.step >= start.updates}
        run = replace(
            schedule.run,
            steps=schedule.steps,
            updates=updates,
            batches=updates if takes_turns else end.batches - start.batches,
            epochs=frozenset((end.epochs - (start.epochs | self._others_epochs(history))).values()),
            batches_per_epoch=self.run.epochs.length,
            finished=finished,
            rate=schedule.rate,
            highest=schedule.highest,
            rate_changed=bool(rates - {schedule.start_rate, None}),
            tenth_since=schedule.tenth_since,
            collapsed_since=schedule.collapsed_since,
            stepped_at=schedule.stepped_at,
            update_at=sites.location_of(history.updated_at),
        )
        return judges.judge_schedule(run)

    def _misdirected(self, schedule: Schedule, driven: History, finished: bool) -> Finding | None:
        """Its optimizer is idle, or has two of its kind, while another works without any."""
        framework = self.audit.framework
        latest = schedule.latest or schedule.start
        is_idle = (
            latest.updates == driven.step
            and schedule.idle_steps >= 2
            and self.audit.schedule.updates - latest.all_updates >= _IDLE_UPDATES
        )
        at_work = (s for s in self._schedules if s.history is driven and s.steps)
        alike = [other for other in at_work if other.run.kind == schedule.run.kind]
        is_doubled = alike[1:][-1:] == [schedule] and driven.step >= _IDLE_UPDATES
        if not (schedule.created_as and (is_idle or is_doubled)):
            return None
        own = schedule.optimizer()
        held = set(map(id, framework.parameters_of(own) if own else ()))
        for optimizer, history in framework.optimizers.items():
            if history.step < _IDLE_UPDATES or len(history.rates) > 1 or self.drives(optimizer):
                continue
            is_successor = finished and history.created_as > schedule.created_as
            overlaps = not held.isdisjoint(map(id, framework.parameters_of(optimizer)))
            if is_doubled or is_successor or overlaps:
                seen = MisdirectedSchedule(
                    kind=schedule.run.kind,
                    steps=schedule.idle_steps if is_idle else schedule.steps,
                    updates=history.step,
                    rate=framework.rate_of(optimizer),
                    doubled=not is_idle,
                    created_at=schedule.run.created_at,
                    driven_at=sites.location_of(driven.created_at),
                    working_at=sites.location_of(history.created_at),
                )
                return judges.judge_misdirected(seen)
        return None

    def _unattached(self, schedule: Schedule) -> Finding | None:
        """It moves on, beside an optimizer that was given its first value."""
        framework = self.audit.framework
        moved_at = schedule.moved_at
        if schedule.is_given or moved_at is None:
            return None
        working = [pair for pair in framework.optimizers.items() if pair[1].step]
        is_constant = all(history.steady_rate is not None for _, history in working)
        if not is_constant or self.audit.schedule.updates - moved_at < _IDLE_UPDATES:
            return None  # The program may hand the rate over itself.
        for optimizer, history in working:
            rate = None if self.drives(optimizer) else framework.rate_of(optimizer)
            if rate in (schedule.run.rate, schedule.run.target) and rate != schedule.rate:
                seen = UnattachedSchedule(
                    kind=schedule.run.kind,
                    steps=schedule.steps,
                    updates=history.step,
                    rate=rate,
                    scheduled=schedule.rate,
                    created_at=schedule.run.created_at,
                    stepped_at=schedule.stepped_at,
                    working_at=sites.location_of(history.created_at),
                )
                return judges.judge_unattached(seen)
        return None


def shape_of(function: Callable[[int], float]) -> Shape:
    """A schedule ends where it reaches 0 or turns up again, and its warm-up where it peaks."""
    curve = []
    peak = 0
    with suppress(Exception):  # The user's function may be written only for the steps of its run.
        curve.append(float(function(0)))
        for last in range(_LONGEST_PROBE):
            value = float(function(last + 1))
            if value > curve[peak] and peak == last:
                peak = last + 1
            elif curve[last] < curve[peak] and (curve[last] <= 0 or value > curve[last]):
                return last, peak or None
            curve.append(value)
    return None, peak if 0 < peak < len(curve) - 1 else None


def first_count(settings: list[Any]) -> int | None:
    """Of the settings that could give a schedule's length, the first that does."""
    numbers = (value for value in settings if isinstance(value, int | float))
    return next((int(number) for number in numbers if 0 < number < math.inf), None)


def _since(since: int | None, now: int, holds: bool) -> int | None:
    return None if not holds else now if since is None else since
