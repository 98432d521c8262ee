"""A learning-rate schedule's steps, counted beside updates, batches and epochs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from firstfault.observations.ineffective import ScheduleRun
from firstfault.watch import sites

_COLLAPSED = 1e-4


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


def _since(since: int | None, now: int, holds: bool) -> int | None:
    return None if not holds else now if since is None else since
