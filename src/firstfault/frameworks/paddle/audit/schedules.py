"""Tells the core of Paddle's learning-rate schedulers."""

from __future__ import annotations

import functools
import math
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from paddle.optimizer import lr

from firstfault.frameworks.paddle.audit.check import Check, Listening, Step
from firstfault.frameworks.paddle.base import private
from firstfault.training.checks import schedules
from firstfault.watched import sites

_DECAYS = (lr.StepDecay, lr.MultiStepDecay, lr.ExponentialDecay, lr.NaturalExpDecay)


class Schedules(schedules.Schedules, Check):
    def listeners(self) -> Iterable[Listening]:
        for kind in (lr.LRScheduler, lr.ReduceOnPlateau):  # That one skips its base.
            yield kind, "__init__", self._on_created
            yield kind, "step", self._on_step

    def on_optimizer(self, optimizer: Any) -> None:
        if schedule := self._by_scheduler.get(private.schedule(optimizer)):
            schedule.is_given = True

    def before_update(self, step: Step) -> None:
        """Only now is it known which one drives the optimizer: the program may swap it."""
        scheduler = private.schedule(step.optimizer)
        schedule = self._by_scheduler.get(scheduler)
        if schedule and schedule.history is None:
            for earlier in (s for s in self._schedules if s.history is step.history):
                earlier.counts_steps = schedule.counts_steps = False  # Each has a part of the run.
            schedule.rate = float(scheduler.last_lr)  # Its state may have been loaded since.
            self.attach(schedule, step.history, step.update.summary.rate)
            start = schedule.start
            epochs = start.epochs if start.all_updates else Counter()
            schedule.start = start._replace(batches=start.batches - 1, epochs=epochs)
        super().before_update(step)

    def drives(self, optimizer: Any) -> bool:
        return isinstance(private.schedule(optimizer), lr.LRScheduler)

    def _on_created(self, args: Any, kwargs: Any, result: None) -> None:
        scheduler = args[0]
        if isinstance(scheduler.last_lr, float | int):
            rate = float(scheduler.last_lr)
            horizon, warm_up, target = _shape(scheduler)
            is_stock = type(scheduler).step.__module__.startswith("paddle.")
            self.add(
                scheduler,
                rate,
                counts_steps=is_stock and bool(target or rate),
                target=target or rate,
                horizon=horizon,
                warm_up=warm_up,
                decays=isinstance(scheduler, _DECAYS),
            )

    def _on_step(self, args: Any, kwargs: Any, result: None) -> None:
        scheduler = args[0]
        if self._by_scheduler.get(scheduler) is None or _is_called_by_schedule():
            return
        is_told = any(given is not None for given in (*args[1:], *kwargs.values()))
        position = math.inf if is_told else scheduler.last_epoch
        if isinstance(scheduler, lr.ReduceOnPlateau):
            position = 0  # It is told a metric.
        function = functools.partial(_rate_at, scheduler) if _is_function(scheduler) else None
        self.stepped(scheduler, float(scheduler.last_lr), position, function)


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
    highest = state["base_lr" if _is_function(scheduler) else "last_lr"]
    return schedules.first_count(ends), None, float(state.get("max_lr", highest))
