"""Learning-rate schedules: which optimizer they drive, and how often they are stepped."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch.optim import lr_scheduler

from firstfault.frameworks.torch.audit import schedule_shapes
from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step
from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.structure import parameters_of
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory
from firstfault.observations.ineffective import MisdirectedSchedule, ScheduleRun, UnreadRate
from firstfault.rules.ineffective.schedules import (
    judge_misdirected,
    judge_schedule,
    judge_unread_rate,
)
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.schedule_log import ScheduleLog
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_MOST_SCHEDULES = 64
_IDLE_UPDATES = 8
_DECAYS = (lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR)
_RATE_NAMES = ("lr", "learning_rate")


@dataclass(eq=False, kw_only=True)
class _Record(ScheduleLog):
    optimizer: Ref
    history: OptimizerHistory
    time: int
    counts_steps: bool
    last: tuple[int, Counter[Any]] | None = None  # Batches and epochs, when last at work.
    idle_since: tuple[int, int, int] = (0, 0, 0)  # Its updates, its steps and all updates.
    probed: bool = False
    said: bool = False


class Schedules(Check):
    rules = ("ineffective/schedule",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._by_scheduler: IdentityMap[_Record] = IdentityMap()
        self._records: list[_Record] = []
        self._updated_at: IdentityMap[sites.Site | None] = IdentityMap()

    def drives(self, optimizer: Any) -> bool:
        return any(_shares_groups(record.optimizer(), optimizer) for record in self._records)

    def on_created(self, frame: FrameType, args: Any, kwargs: Any, result: None) -> None:
        scheduler = args[0]
        optimizer = vars(scheduler).get("optimizer")
        while optimizer is not None and self.program.optimizers.get(optimizer) is None:
            optimizer = getattr(optimizer, "optimizer", None)  # Accelerate wraps it.
        history = self.program.optimizers.get(optimizer)
        rate = _rate(optimizer) if history else None
        if history is None or rate is None:
            return
        parts = [self._by_scheduler.get(part) for part in private.parts_of_schedule(scheduler)[0]]
        self._records = [r for r in self._records if r not in parts][-_MOST_SCHEDULES:]
        horizon, warm_up = schedule_shapes.from_settings(scheduler)
        groups = optimizer.param_groups
        run = ScheduleRun(
            kind=type(scheduler).__name__,
            steps=0,
            updates=0,
            batches=0,
            rate=rate,
            highest=rate,
            target=max(
                float(group.get("max_lr", group.get("initial_lr", rate))) for group in groups
            ),
            horizon=horizon,
            warm_up=warm_up,
            per_batch=(kwargs.get("steps_per_epoch") or 0) > 1,
            decays=isinstance(scheduler, _DECAYS),
            created_at=sites.location_of(sites.user_site(frame)),
        )
        record = _Record(
            run=run,
            optimizer=weakref.ref(optimizer),
            history=history,
            first_update=history.step,
            first_batch=self.run.backward_passes,
            first_epochs=self.run.epochs.counts.copy(),
            time=self.program.parameters.tick(),
            counts_steps=type(scheduler).step.__module__.startswith("torch.optim."),
            rate=rate,
            highest=rate,
            idle_since=(history.step, 0, self.audit.schedule.updates),
        )
        self._records.append(self._by_scheduler.put(scheduler, record))

    def on_step(self, frame: FrameType, args: Any, kwargs: Any, result: None) -> None:
        record = self._by_scheduler.get(args[0])
        rate = _rate(record.optimizer()) if record and not record.said else None
        if record is None or rate is None:
            return
        record.stepped(rate, record.history.step)
        if record.idle_since[0] != record.history.step:
            record.idle_since = (record.history.step, record.steps, self.audit.schedule.updates)
            record.last = (
                self.run.backward_passes,
                self.run.epochs.counts.copy(),
            )
        if is_sampled(record.steps, 1):
            record.site = sites.user_site(frame)
            self._review(record, args[0], is_told=bool(args[1:]) or kwargs.get("epoch") is not None)

    def _review(self, record: _Record, scheduler: Any, *, is_told: bool) -> None:
        # One that is told its position, or that has been resumed, counts in its own way.
        if is_told or getattr(scheduler, "last_epoch", 0) > record.steps + 1:
            record.counts_steps &= isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        updates = record.history.step - record.first_update
        batches = self.run.backward_passes - record.first_batch
        is_out_of_step = updates and (batches >= 2 * record.steps or record.steps > 2 * updates)
        if is_out_of_step and record.run.horizon is None and not record.probed:
            record.probed = True
            if shape := schedule_shapes.from_function(self.run.process, scheduler):
                record.run = replace(record.run, horizon=shape[0], warm_up=shape[1])
        self._judge(record, finished=False)

    def before_update(self, step: Step) -> None:
        self._updated_at.put(step.history, step.update.site)
        if not step.update.step:
            step.history.first_rate = _rate(step.optimizer)
        if step.update.step >= _IDLE_UPDATES and self.audit.is_first(
            self, (step.history.created_as, step.update.step.bit_length())
        ):
            for record in self._records:
                self._judge(record, finished=False)
            if step.optimizer:
                self._check_unread(step.optimizer, step.history)

    def finish(self) -> None:
        for record in self._records:
            self._judge(record, finished=True)
        for optimizer, history in self.program.optimizers.items():
            self._check_unread(optimizer, history)

    def _judge(self, record: _Record, *, finished: bool) -> None:
        if record.said:
            return
        self.audit.checked("ineffective/schedule")
        misdirected = self._misdirected(record, finished)
        record.said = self.audit.say(judge_misdirected(misdirected) if misdirected else None)
        history, epochs = record.history, self.run.epochs
        others = [r for r in self._records if r is not record and r.history is history]
        if (
            record.said
            or not record.counts_steps
            or (not record.steps and any(r.steps for r in others))
        ):
            return
        is_current = history is self.run.latest
        batches, counts = (
            record.last
            if record.last and not is_current
            else (self.run.backward_passes, epochs.counts)
        )
        rates = {entry.rate for entry in history.summaries if entry.step >= record.first_update}
        record.first_epochs |= history.epochs_before  # Those were another optimizer's.
        run = replace(
            record.so_far(history.step, batches, counts),
            batches_per_epoch=epochs.length,
            finished=finished,
            rate_changed=bool(rates - {record.run.rate, None}),
            update_at=sites.location_of(self._updated_at.get(history)),
        )
        # Schedules that share an optimizer each cover a part of the run.
        if not (others and record.steps and record.collapsed_since is None):
            record.said = self.audit.say(judge_schedule(run))

    def _misdirected(self, record: _Record, finished: bool) -> MisdirectedSchedule | None:
        own, (_, steps_then, updates_then) = record.optimizer(), record.idle_since
        idle_steps = record.steps - steps_then
        is_idle = (
            record.idle_since[0] == record.history.step
            and idle_steps >= 2
            and self.audit.schedule.updates - updates_then >= _IDLE_UPDATES
        )
        twins = [
            r
            for r in self._records
            if r.history is record.history and r.run.kind == record.run.kind and r.steps
        ]
        is_doubled = len(twins) > 1 and twins[-1] is record and record.history.step >= _IDLE_UPDATES
        for optimizer, history in self.program.optimizers.items() if is_idle or is_doubled else ():
            rates = history.rates
            if history.step < _IDLE_UPDATES or len(rates) > 1 or self.drives(optimizer):
                continue
            held = set(map(id, parameters_of(own))) if own else set()
            is_successor = finished and history.created_as > record.time
            if is_doubled or is_successor or any(id(p) in held for p in parameters_of(optimizer)):
                return MisdirectedSchedule(
                    kind=record.run.kind,
                    steps=idle_steps if is_idle else record.steps,
                    updates=history.step,
                    rate=_rate(optimizer),
                    doubled=not is_idle,
                    created_at=record.run.created_at,
                    driven_at=sites.location_of(record.history.created_at),
                    working_at=sites.location_of(history.created_at),
                )
        return None

    def _check_unread(self, optimizer: Any, history: OptimizerHistory) -> None:
        rate = _rate(optimizer)
        is_steady = history.rates == {rate}
        if (
            rate is None
            or rate != history.first_rate
            or not is_steady
            or not type(optimizer).__module__.startswith("torch.optim.")
        ):
            return
        stored = {f"optimizer.{name}": vars(optimizer).get(name) for name in _RATE_NAMES}
        stored['group["learning_rate"]'] = optimizer.param_groups[0].get("learning_rate")
        rates = {group["lr"] for group in optimizer.param_groups}
        for place, value in stored.items():
            if type(value) is float and value not in rates:
                created_at = sites.location_of(history.created_at)
                self.audit.say(
                    judge_unread_rate(
                        UnreadRate(
                            step=history.step,
                            place=place,
                            value=value,
                            rate=rate,
                            created_at=created_at,
                        )
                    )
                )


def _rate(optimizer: Any) -> float | None:
    rates = [group.get("lr") for group in optimizer.param_groups] if optimizer else []
    return max((float(rate) for rate in rates if isinstance(rate, float | int)), default=None)


def _shares_groups(one: Any, other: Any) -> bool:
    return bool(one and other) and any(a is b for a in one.param_groups for b in other.param_groups)
