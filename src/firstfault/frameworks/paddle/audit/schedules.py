"""Learning-rate schedules: whether they drive an optimizer, and how often they are stepped."""

from __future__ import annotations

import functools
import math
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from paddle.optimizer import lr

from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Listening
from firstfault.frameworks.paddle.base import private
from firstfault.frameworks.paddle.program.optimizers import OptimizerHistory, Update
from firstfault.observations.dialect import PADDLE
from firstfault.observations.ineffective import ScheduleRun, UnattachedSchedule
from firstfault.rules.ineffective.schedules import judge_schedule, judge_unattached
from firstfault.training.schedule_log import ScheduleLog, shape_of
from firstfault.watched import sites

_MOST_SCHEDULES = 64
_IDLE_UPDATES = 8
_DECAYS = (lr.StepDecay, lr.MultiStepDecay, lr.ExponentialDecay, lr.NaturalExpDecay)


@dataclass(eq=False)
class _Record:
    scheduler: Any
    created_at: sites.Site | None
    first_rates: tuple[float, ...]  # Where it starts, and what it is set up to reach.
    steps: int = 0
    stepped_at: sites.Site | None = None
    moved_at: int | None = None  # All updates so far, when its rate first left `first_rates`.
    is_given: bool = False  # To an optimizer's constructor.
    counts_steps: bool = True
    history: OptimizerHistory | None = None
    log: ScheduleLog | None = None
    said: bool = False


class Schedules(Check):
    rules = ("ineffective/schedule",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._records: deque[_Record] = deque(maxlen=_MOST_SCHEDULES)

    def listeners(self) -> Iterable[Listening]:
        for kind in (lr.LRScheduler, lr.ReduceOnPlateau):  # That one skips its base.
            yield kind, "__init__", self._on_created
            yield kind, "step", self._on_step

    def on_optimizer(self, optimizer: Any) -> None:
        if record := self._record_of(private.schedule(optimizer)):
            record.is_given = True

    def before_update(self, update: Update, listening: ExitStack) -> None:
        record = self._record_of(private.schedule(update.optimizer))
        if record and record.log is None:
            record.is_given, record.history = True, update.history
            record.log = self._new_log(record, update.history)
        self._judge_all(finished=False)

    def finish(self) -> None:
        self._judge_all(finished=True)

    def _record_of(self, scheduler: Any) -> _Record | None:
        return next((r for r in reversed(self._records) if r.scheduler is scheduler), None)

    def _on_created(self, args: Any, kwargs: Any, result: None) -> None:
        scheduler = args[0]
        if isinstance(scheduler.last_lr, float | int):
            rates = (float(scheduler.last_lr), _shape(scheduler)[2])
            counts_steps = type(scheduler).step.__module__.startswith("paddle.")
            self._records.append(_Record(scheduler, sites.here(), rates, counts_steps=counts_steps))

    def _on_step(self, args: Any, kwargs: Any, result: None) -> None:
        record = self._record_of(args[0])
        if record is None or _is_called_by_schedule():
            return
        record.steps, record.stepped_at = record.steps + 1, record.stepped_at or sites.here()
        rate = float(args[0].last_lr)
        if record.moved_at is None and rate != record.first_rates[0]:
            record.moved_at = self.audit.schedule.updates
        if not isinstance(args[0], lr.ReduceOnPlateau):
            # One that is told its position, or that has been resumed, counts in its own way.
            is_told = any(given is not None for given in (*args[1:], *kwargs.values()))
            record.counts_steps &= not is_told and args[0].last_epoch <= record.steps
        if record.log and record.history:
            record.log.stepped(rate, record.history.step)
            record.log.site = record.stepped_at

    def _new_log(self, record: _Record, history: OptimizerHistory) -> ScheduleLog:
        scheduler, rate = record.scheduler, float(record.scheduler.last_lr)
        horizon, warm_up, target = _shape(scheduler)
        run = ScheduleRun(
            kind=type(scheduler).__name__,
            steps=0,
            updates=0,
            batches=0,
            rate=rate,
            highest=rate,
            target=target or rate,
            horizon=horizon,
            warm_up=warm_up,
            decays=isinstance(scheduler, _DECAYS),
            created_at=sites.location_of(record.created_at),
            dialect=PADDLE,
        )
        counts = self.run.epochs.counts
        return ScheduleLog(
            run=run,
            first_update=history.step,
            first_batch=self.run.backward_passes - 1,
            first_epochs=counts.copy() if self.audit.schedule.updates else type(counts)(),
            rate=rate,
            highest=rate,
            steps=record.steps,
        )

    def _judge_all(self, *, finished: bool) -> None:
        for record in self._records:
            if not record.said:
                self.audit.checked(*self.rules)
                record.said = self._judge(record, finished) or self._judge_unattached(record)

    def _judge(self, record: _Record, finished: bool) -> bool:
        log, history = record.log, record.history
        if not (log and history and record.counts_steps and log.run.target):
            return False
        if any(other is not record and other.history is history for other in self._records):
            return False  # Schedules that take turns each cover a part of the run.
        counter, scheduler = self.run.epochs, record.scheduler
        is_out_of_step = history.step >= 2 * log.steps or log.steps > 2 * history.step
        if finished and _is_function(scheduler) and is_out_of_step and log.steps:
            shape = shape_of(self.run.process, functools.partial(_rate_at, scheduler))
            log.run = replace(log.run, horizon=shape[0], warm_up=shape[1]) if shape else log.run
        run = log.so_far(history.step, self.run.backward_passes, counter.counts)
        is_alone = len(self.program.optimizers) == 1  # Or the batches and epochs may be another's.
        run = replace(
            run,
            batches=run.batches if is_alone else run.updates,
            batches_per_epoch=counter.length,
            finished=finished,
            rate_changed=record.scheduler.last_lr != log.run.rate,
            update_at=sites.location_of(history.updated_at),
        )
        return self.audit.say(judge_schedule(run))

    def _judge_unattached(self, record: _Record) -> bool:
        if record.is_given or record.moved_at is None:
            return False
        working = [(o, history) for o, history in self.program.optimizers.items() if history.step]
        rates = [history.rates for _, history in working]
        is_constant = all(r == {w[1].first_rate} for r, w in zip(rates, working, strict=True))
        if not is_constant or self.audit.schedule.updates - record.moved_at < _IDLE_UPDATES:
            return False  # The program may hand the rate over itself, with `set_lr`.
        for optimizer, history in working:
            rate, scheduled = private.schedule(optimizer), float(record.scheduler.last_lr)
            if isinstance(rate, float) and rate in record.first_rates and rate != scheduled:
                seen = UnattachedSchedule(
                    kind=type(record.scheduler).__name__,
                    steps=record.steps,
                    updates=history.step,
                    rate=rate,
                    scheduled=scheduled,
                    created_at=sites.location_of(record.created_at),
                    stepped_at=sites.location_of(record.stepped_at),
                    working_at=sites.location_of(history.created_at),
                )
                return self.audit.say(judge_unattached(seen))
        return False


def _is_called_by_schedule() -> bool:
    """As a warm-up steps the schedule that follows it."""
    files = (frame.f_code.co_filename for frame in sites.frames_from(sys._getframe()))
    caller = next((file for file in files if not file.startswith(sites.OURS)), None)
    return caller == str(lr.__file__)


def _is_function(scheduler: Any) -> bool:
    """Of the user's, so that its settings do not show its shape."""
    return isinstance(scheduler, lr.LambdaDecay) or not private.is_stock(scheduler)


def _rate_at(scheduler: Any, step: int) -> float:
    scheduler.last_epoch = step
    return float(scheduler.get_lr())


def _shape(scheduler: Any) -> tuple[int | None, int | None, float]:
    """The step at which it has run its course, that of its warm-up, and its highest rate."""
    state = vars(scheduler)
    if isinstance(scheduler, lr.LinearWarmup):
        after, warm_up = state["learning_rate"], state["warmup_steps"]
        rest = _shape(after)[0] if isinstance(after, lr.LRScheduler) else None
        return rest and rest + warm_up, warm_up, float(state["end_lr"])
    if isinstance(scheduler, lr.NoamDecay):
        warm_up = state["warmup_steps"]
        return None, warm_up, state["base_lr"] / math.sqrt(state["d_model"] * warm_up)
    ends = [state.get("T_max"), state.get("total_steps")]
    ends += [None if state.get("cycle") else state.get("decay_steps")]
    ends += [max(state.get(name) or [None]) for name in ("milestones", "boundaries")]
    horizon = next((int(end) for end in ends if isinstance(end, int | float) and end > 0), None)
    highest = state["base_lr" if _is_function(scheduler) else "last_lr"]
    return horizon, None, float(state.get("max_lr", highest))
