"""The order in which fixes are tried, and the work that all trials of one finding may take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from firstfault.findings import Edit
from firstfault.observations.candidates import CandidateFix, Plan, Result, Trial
from firstfault.rules import proof
from firstfault.rules.choosing import looser
from firstfault.watched.process import Process, is_for_the_program

# Work is counted in elements that operations read, so it is the same on every machine.
MOST_WORK = 1e10  # About half a minute: replays on one core took 1.4 to 7 ns for each.
_WORK_OF_A_CALL = 20_000  # However small, an operation took about 0.1 ms to replay.
_ACCELERATOR_SPEED = 100  # Against one core, as an order of magnitude.


class CannotTry(Exception):
    """No fault of ours. Its message says why."""


@dataclass(frozen=True)
class PreparedFix:
    """A candidate, put in the terms of one framework and one program."""

    summary: str
    change: Any  # What the adapter's replay does otherwise.
    edits: tuple[Edit, ...] = ()
    lasts: bool = True  # Once installed, it protects later steps too.

    def trial(self, candidate: CandidateFix, result: Result, **facts: Any) -> Trial:
        return Trial(
            candidate=candidate, summary=self.summary, edits=self.edits, result=result, **facts
        )


def work_of(operands: Iterable[tuple[int, bool]]) -> float:
    """Of one operation, from each operand's size and whether it is on the host."""
    sizes = (size if is_on_host else size / _ACCELERATOR_SPEED for size, is_on_host in operands)
    return _WORK_OF_A_CALL + sum(sizes)


class Trials:
    """Those of one finding."""

    def __init__(self, work: float = 0.0) -> None:
        self.done: list[Trial] = []
        self.prepared_fixes: dict[CandidateFix, PreparedFix] = {}
        self._work_of_replay = work
        self._work_done = 0.0

    def before_replay(self) -> None:
        self._work_done += self._work_of_replay
        if self._work_done >= MOST_WORK:
            raise CannotTry("the step is too large to replay more often")

    def after_replay(self, work: float) -> None:
        """Expect the next to take as much as the largest so far."""
        self._work_of_replay = max(self._work_of_replay, work)

    def climb(self, plan: Plan, attempt: Callable[[CandidateFix], Trial | None]) -> None:
        for trial in climb(plan, attempt):  # One by one, as the work may run out.
            self.done.append(trial)

    @property
    def fix(self) -> PreparedFix | None:
        chosen = proof.best(self.done)
        return self.prepared_fixes.get(chosen.candidate) if chosen else None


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
def besides_diagnosis(process: Process, subject: str = "further remedies") -> Iterator[None]:
    """If this fails, the finding is still worth having."""
    try:
        yield
    except CannotTry as reason:
        process.not_checked(f"{subject}, as {reason}")
    except Exception as error:
        if is_for_the_program(error):
            raise
        process.not_checked(f"{subject}, as firstfault failed with {type(error).__name__}")
