"""Replay the failing step as it was, and then with one fix at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from firstfault.findings import Edit
from firstfault.observations.candidates import CandidateFix, Plan, Result, Trial
from firstfault.observations.nonfinite import Operation
from firstfault.rules import choosing, proof
from firstfault.training.history import History
from firstfault.training.rewrites import Expression
from firstfault.training.trials import CannotTry, PreparedFix, Trials
from firstfault.watched.source_file import Unpastable, merged

E = TypeVar("E", bound=Expression)

_MOST_PLACES = 4  # A cap on time: each new place repeats all trials.


class Bench(Trials, ABC, Generic[E]):
    """Decides what is tried. An adapter prepares each change and runs the replays."""

    def __init__(
        self,
        history: History | None,
        first_op: Operation | None,
        expression: E | None,  # Where the user wrote the failing operation.
        work: float = 0.0,  # Of one replay, if that is known.
    ) -> None:
        super().__init__(work)
        self._history = history
        self._first_op = first_op
        self.expressions = [expression] if expression else []
        self._rewritten: list[CandidateFix] = []

    @abstractmethod
    def fails_as_it_is(self) -> bool:
        """The control. Without it, a clean replay would prove nothing."""

    @abstractmethod
    def prepared(self, candidate: CandidateFix) -> PreparedFix | None:
        """By `rewritten`, unless it changes more than an expression. May raise `Unpastable`."""

    @abstractmethod
    def together(self, changes: list[Any]) -> Any:
        """One change made of these rewrites; with none, it changes nothing."""

    @abstractmethod
    def result(self, change: Any) -> Result | None:
        """None where the replay says nothing about the change."""

    @abstractmethod
    def healthy_values(self, change: Any) -> list[Any] | None:
        """The losses and the gradients of an earlier batch, if there is one and they are finite."""

    @abstractmethod
    def distance(self, before: Any, after: Any) -> float:
        """Between two sets of losses or of gradients, relative to the first."""

    def origin_with(self, change: Any) -> tuple[Operation | None, E | None]:
        """Where the step fails once this change is made."""
        return None, None

    def run(self, plan: Plan) -> None:
        while plan.ladders and self.fails_as_it_is():
            self.climb(plan, self._attempt)
            if proof.best(self.done) or not self._finds_another_place():
                return
            self.done = [trial for trial in self.done if trial.candidate not in self._rewritten]
            self._rewritten = []

    def rewritten(self, candidate: CandidateFix) -> PreparedFix | None:
        """The same fix in each place."""
        parts = [part for place in self.expressions if (part := place.fixed_by(candidate))]
        if not parts or len(parts) < len(self.expressions):
            return None
        self._rewritten.append(candidate)
        if len(parts) == 1:
            return parts[0]
        edits: tuple[Edit, ...] = ()
        files = {place.span.file for place in self.expressions}
        if len(files) == 1 and all(part.edits for part in parts):
            with suppress(Unpastable):
                edits = merged([edit for part in parts for edit in part.edits], files.pop())
        lines = " and ".join(dict.fromkeys(str(place.span.line) for place in self.expressions))
        actions = " and ".join(dict.fromkeys(part.summary for part in parts))
        summary = f"{actions}, in {len(parts)} places (line {lines})"
        return PreparedFix(summary, self.together([part.change for part in parts]), edits)

    def _attempt(self, candidate: CandidateFix) -> Trial | None:
        try:
            fix = self.prepared(candidate)
        except Unpastable:
            return None
        if fix is None or any(trial.summary == fix.summary for trial in self.done):
            return None
        if (result := self.result(fix.change)) is None:
            return None
        self.prepared_fixes[candidate] = fix
        is_comparable = result.is_clean and fix.lasts
        change = self._change_by(fix.change) if is_comparable else None
        trial = fix.trial(candidate, result, change=change)
        if self._history is None:
            return trial
        loss = self._history.usual("loss")
        norm = self._history.usual("gradient_norm")
        return replace(trial, usual_norm=norm, usual_loss=loss and max(1.0, loss))

    def _finds_another_place(self) -> bool:
        """As in `log(p)` and `log(1 - p)`: with one guarded, another needs the same guard."""
        tried = [trial.candidate for trial in self.done if trial.candidate in self._rewritten]
        if not (tried and self._first_op) or len(self.expressions) >= _MOST_PLACES:
            return False
        first_op, other = self.origin_with(self.prepared_fixes[tried[-1]].change)
        if not (first_op and other) or any(other.span == known.span for known in self.expressions):
            return False
        if choosing.for_operation(first_op) != choosing.for_operation(self._first_op):
            return False
        self.expressions.append(other)
        return True

    @cached_property
    def _baseline(self) -> list[Any] | None:
        return self.healthy_values(self.together([]))

    def _change_by(self, change: Any) -> float | None:
        """How far a fix moves the loss and gradients of an earlier, healthy batch."""
        with suppress(CannotTry):  # The trial stands, and says nothing of that batch.
            if self._baseline and (changed := self.healthy_values(change)):
                return max(map(self.distance, self._baseline, changed))
        return None
