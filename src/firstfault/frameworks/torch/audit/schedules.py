"""Tells the core of PyTorch's learning-rate schedulers, and looks for rates that nothing reads."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from types import FrameType
from typing import Any

from torch.optim import lr_scheduler

from firstfault.frameworks.torch.audit.check import Check, rate_of
from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory
from firstfault.observations.ineffective import UnreadRate
from firstfault.rules.ineffective.schedules import judge_unread_rate
from firstfault.training.checks import schedules
from firstfault.watched import sites

_DECAYS = (lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR)


class Schedules(schedules.Schedules, Check):
    def on_created(self, frame: FrameType, args: Any, kwargs: Any, result: None) -> None:
        scheduler = args[0]
        optimizer = self.program.optimizers.unwrapped(vars(scheduler).get("optimizer"))
        history = self.program.optimizers.get(optimizer)
        if history is None or (rate := rate_of(optimizer)) is None:
            return
        parts = [*map(self._by_scheduler.get, private.parts_of_schedule(scheduler)[0])]
        self._schedules = [schedule for schedule in self._schedules if schedule not in parts]
        horizon, warm_up = _shape(scheduler)
        targets = (g.get("max_lr", g.get("initial_lr", rate)) for g in optimizer.param_groups)
        schedule = self.add(
            scheduler,
            rate,
            counts_steps=type(scheduler).step.__module__.startswith("torch.optim."),
            target=max(map(float, targets)),
            horizon=horizon,
            warm_up=warm_up,
            per_batch=(kwargs.get("steps_per_epoch") or 0) > 1,
            decays=isinstance(scheduler, _DECAYS),
        )
        schedule.optimizer = weakref.ref(optimizer)
        schedule.created_as = self.program.parameters.tick()
        self.attach(schedule, history, rate)

    def on_step(self, frame: FrameType, args: Any, kwargs: Any, result: None) -> None:
        scheduler = args[0]
        schedule = self._by_scheduler.get(args[0])
        if self.run.rank is not None:
            self.program.optimizers.on_scheduled(scheduler.optimizer, frame)
        if schedule is None or (rate := rate_of(schedule.optimizer())) is None:
            return
        is_told = args[1:] or kwargs.get("epoch") is not None
        position = math.inf if is_told else getattr(scheduler, "last_epoch", 0)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            position = 0  # It is told a metric.
        is_function = isinstance(scheduler, lr_scheduler.LambdaLR) and not schedule.run.horizon
        self.stepped(scheduler, rate, position, scheduler.lr_lambdas[0] if is_function else None)

    def drives(self, optimizer: Any) -> bool:
        """A wrapper shares the groups of the optimizer inside it."""
        driven = filter(None, (schedule.optimizer() for schedule in self._schedules))
        groups = {id(group) for other in driven for group in other.param_groups}
        return bool(optimizer) and not groups.isdisjoint(map(id, optimizer.param_groups))

    def _others_epochs(self, history: OptimizerHistory) -> Counter[Any]:
        return history.epochs_before

    def _review(self, *, finished: bool) -> None:
        super()._review(finished=finished)
        for optimizer, history in self.program.optimizers.items():
            is_stock = type(optimizer).__module__.startswith("torch.optim.")
            if is_stock and (finished or history is self.run.latest):
                self._check_unread(optimizer, history)

    def _check_unread(self, optimizer: Any, history: OptimizerHistory) -> None:
        rate = rate_of(optimizer)
        groups = optimizer.param_groups
        if rate is None or rate != history.steady_rate:
            return
        stored = {f"optimizer.{key}": vars(optimizer).get(key) for key in ("lr", "learning_rate")}
        stored['group["learning_rate"]'] = groups[0].get("learning_rate")
        for place, value in stored.items():
            if type(value) is float and value not in {group["lr"] for group in groups}:
                created_at = sites.location_of(history.created_at)
                seen = UnreadRate(
                    step=history.step, place=place, value=value, rate=rate, created_at=created_at
                )
                self.audit.say(judge_unread_rate(seen))


def _shape(scheduler: Any) -> schedules.Shape:
    state, (parts, switches) = vars(scheduler), private.parts_of_schedule(scheduler)
    if parts and switches:
        last = _shape(parts[-1])[0]
        return last and switches[-1] + last, _shape(parts[0])[1]
    if isinstance(scheduler, lr_scheduler.LinearLR) and state["start_factor"] < state["end_factor"]:
        return None, state["total_iters"]
    if isinstance(scheduler, lr_scheduler.ConstantLR):
        return None, None
    settings = getattr(next(iter(state.get("lr_lambdas", ())), None), "keywords", {})
    ends = [state.get(name) for name in ("T_max", "total_steps", "total_iters")]
    ends += [settings.get("num_training_steps"), max(state.get("milestones") or [None])]
    return schedules.first_count(ends), settings.get("num_warmup_steps") or None
