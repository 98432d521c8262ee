"""A learning-rate schedule's steps, counted beside updates, batches and epochs."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from firstfault.observations.ineffective import ScheduleRun
from firstfault.watched import isolation, sites
from firstfault.watched.process import Process

Shape = tuple[int | None, int | None]  # Where a schedule ends, and where its warm-up does.
_COLLAPSED = 1e-4
_LONGEST_PROBE = 200_000
_PROBE_SECONDS = 0.25


@dataclass(eq=False, kw_only=True)
class ScheduleLog:
    run: ScheduleRun  # What was known at its creation.
    first_update: int
    first_batch: int
    first_epochs: Counter[Any]
    rate: float
    highest: float
    steps: int = 0
    site: sites.Site | None = None
    tenth_since: int | None = None
    collapsed_since: int | None = None

    def stepped(self, rate: float, updates: int) -> None:
        self.steps += 1
        self.rate, self.highest = rate, max(rate, self.highest)
        now = updates - self.first_update
        self.tenth_since = _since(self.tenth_since, now, rate <= 0.1001 * self.highest)
        self.collapsed_since = _since(self.collapsed_since, now, rate <= _COLLAPSED * self.highest)

    def so_far(self, updates: int, batches: int, epochs: Counter[Any]) -> ScheduleRun:
        return replace(
            self.run,
            steps=self.steps,
            updates=updates - self.first_update,
            batches=batches - self.first_batch,
            epochs=frozenset((epochs - self.first_epochs).values()),
            rate=self.rate,
            highest=self.highest,
            tenth_since=self.tenth_since,
            collapsed_since=self.collapsed_since,
            stepped_at=sites.location_of(self.site),
        )


def shape_of(process: Process, factor: Callable[[int], float]) -> Shape | None:
    """A function of the user's may have effects, so it is called only in a fork."""
    if isolation.can_fork():
        with suppress(isolation.IsolationError):
            work = functools.partial(_follow, factor)
            return isolation.in_fork(process, work, 20 * _PROBE_SECONDS)
    return None


def _follow(factor: Callable[[int], float]) -> Shape:
    deadline, curve = time.monotonic() + _PROBE_SECONDS, [float(factor(0))]
    peak = 0
    with suppress(Exception):
        while len(curve) < _LONGEST_PROBE and time.monotonic() < deadline:
            value, last = float(factor(len(curve))), len(curve) - 1
            if value > curve[peak] and peak == last:
                peak = last + 1
            elif curve[last] < curve[peak] and (curve[last] <= 0 or value > curve[last]):
                return last, peak or None
            curve.append(value)
    return None, peak if 0 < peak < len(curve) - 1 else None


def _since(since: int | None, now: int, holds: bool) -> int | None:
    return None if not holds else now if since is None else since
