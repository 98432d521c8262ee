"""The time that experiments get, and the order in which remedies are tried."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from firstfault.observations.candidates import CandidateFix, Plan, Trial
from firstfault.rules import proof
from firstfault.rules.choosing import looser
from firstfault.watched.process import Process, raised_by_signal_handler

BUDGET_S = 30.0


class CannotTry(Exception):
    """No fault of ours. Its message says why."""


class OutOfTime(Exception):
    """The next replay would end after the budget for one finding."""


class Clock:
    def __init__(self) -> None:
        self._last = time.monotonic()
        self._deadline = self._last + BUDGET_S

    def before_replay(self) -> None:
        """A replay cannot be broken off, so expect it to take as long as the last one."""
        now = time.monotonic()
        expected, self._last = now - self._last, now
        if now + expected > self._deadline:
            raise OutOfTime


def climb(plan: Plan, attempt: Callable[[CandidateFix], Trial | None]) -> Iterator[Trial]:
    for ladder in plan.ladders:
        weaker = trial = None
        for trial in filter(None, map(attempt, ladder)):
            yield trial
            if proof.is_enough(trial, weaker):
                break
            weaker = trial
        while trial and weaker is None and (candidate := looser(trial)):
            if trial := attempt(candidate):
                yield trial


@contextmanager
def besides_diagnosis(process: Process, subject: str) -> Iterator[None]:
    """If this fails, the finding is still worth having."""
    try:
        yield
    except OutOfTime:
        process.not_checked(f"{subject}, as experiments get {BUDGET_S:.0f} s")
    except CannotTry as reason:
        process.not_checked(f"{subject}, as {reason}")
    except Exception as error:
        if raised_by_signal_handler(error.__traceback__):
            raise
        process.not_checked(f"{subject}, as firstfault failed with {type(error).__name__}")
