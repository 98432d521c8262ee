"""Non-finite values that ruin no weight: in an evaluation, a skipped update or a buffer.

The program may well deal with these itself, so their findings are held until it shows otherwise.
"""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, Generic

from firstfault.training.adapter import Adapter, Outcome, U, Weights
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.diagnosis import Diagnosis, Symptom
from firstfault.training.fault_policy import FaultPolicy
from firstfault.training.history import History, Reading
from firstfault.training.reporter import Gravity
from firstfault.training.run import Run
from firstfault.watched import nan_tests, sites

Ref = weakref.ref[Any]  # To a tensor.

_FREE_ATTEMPTS = 3  # After these, a place that yields no finding is replayed ever more rarely.
_SKIPS_IN_A_ROW = 8  # Each halves the scale, and a loss that is bad at 1/256 of it stays bad.
_COLLAPSED_SCALE = 2.0**-10  # A gradient that overflows at this scale is not one it can save.
# A loss that is not finite in so many updates from the start, or in a row, is no odd batch.
_BAD_FROM_THE_START, _BAD_IN_A_ROW = 8, 100
_RECENT_TESTS = 8  # A loop tests a few values in each step.
_REFUSALS = (AssertionError, ValueError, RuntimeError, ArithmeticError)  # Raised on purpose.
_UNSEEN = "The program was not seen to print it, test it or train on it."


class UnconfirmedNans(Generic[U]):
    def __init__(
        self, run: Run, adapter: Adapter[U], weights: Weights, policy: FaultPolicy[U]
    ) -> None:
        self._weights = weights
        self._run = run
        self._adapter = adapter
        self._policy = policy
        self._attempts: Counter[object] = Counter()
        self._last: dict[object, str] = {}  # The finding that each place gave.
        # These two are kept with the count of model calls at the time.
        self._tested: deque[tuple[Ref, int]] = deque(maxlen=_RECENT_TESTS)
        self._last_read: tuple[Ref, int] | None = None
        self._bad_losses: dict[str, tuple[History, int, int]] = {}  # First and last step.

    def forget_tensors(self) -> None:
        self._tested.clear()
        self._last_read = None

    def on_test(self, ref: Ref) -> None:
        """The user's own code asks whether this tensor is finite."""
        self._tested.append((ref, self._run.model_calls))
        reporter = self._run.reporter
        # Numbers that it has read may have gone into a new tensor.
        is_of_numbers = reporter.reactions.is_waiting and any(self._bad_and_tested())
        if is_of_numbers or (reporter.holding and self.was_tested()):
            reporter.on_test()

    def was_tested(self) -> bool:
        """Whether the user has tested a bad result. Masking the NaNs of a data set is not that."""
        return any(self._adapter.is_result(ref()) for ref in self._bad_and_tested())

    def on_bad_read(
        self, ref: Ref, value: float, frame: FrameType, look: Callable[[], object]
    ) -> None:
        """The program reads a non-finite value. Unless it tests it, `look` is for its cause."""
        self._last_read, reporter = (ref, self._run.model_calls), self._run.reporter
        if self.was_tested() or reporter.has_just_tested:
            reporter.on_test()
            return
        reporter.reactions.on_read(ref(), frame, look)
        reporter.listen_for(value)

    def last_noticed(self) -> Ref | None:
        """A non-finite value that the program tested or read since it last called a model."""
        read = self._last_read
        is_recent = read and read[1] == self._run.model_calls
        return next(self._bad_and_tested(), read[0] if read and is_recent else None)

    def is_refusal(self, error: BaseException) -> bool:
        """Whether the user's own code raised this because it found a value not to be finite."""
        entry = next(iter(sites.traceback_entries(error.__traceback__)), None)
        is_meant = isinstance(error, _REFUSALS) or type(error) is Exception
        if not (entry and is_meant and sites.is_users(entry.tb_frame)):
            return False
        return self._has_tested() or nan_tests.has_raised(
            entry.tb_frame, entry.tb_lasti, entry.tb_lineno
        )

    def before_failing_exit(self) -> None:
        """The program gives up, as in `if not math.isfinite(loss): sys.exit(1)`."""
        run, aftermath = self._run, "The program tested the value and gave up."
        if not run.active or run.reporter.stopped or not self._has_tested():
            return
        ref = self.last_noticed()
        if ref and (found := self._adapter.diagnose(Symptom.LAST_RESULT, ref, None)):
            run.reporter.publish(found.finding, aftermath)
        else:
            run.reporter.publish_tested(aftermath)

    def _has_tested(self) -> bool:
        return self._run.reporter.has_just_tested or any(self._bad_and_tested())

    def _bad_and_tested(self) -> Iterator[Ref]:
        """Since a model was last called, newest first."""
        for ref, when in reversed(self._tested):
            if when == self._run.model_calls and (value := ref()) is not None:
                with self._weights.unrecorded():
                    is_bad = self._weights.kinds_in(value)
                if is_bad:
                    yield ref

    def on_decision(self, finding_id: str, op: str, site: sites.Site | None) -> None:
        """An operation such as `argmax` is given the NaN of a held finding."""
        line = f" at line {site.line}" if site else ""
        warning = f"`{op}`{line} turned the NaN into an ordinary-looking answer."
        self._run.reporter.warn_at_end(finding_id, warning)

    def before_update(self, update: U, reading: Reading) -> None:
        """Of one whose gradients are finite, or that a loss scaler skips."""
        history, is_collapsed = update.history, reading.skipped and reading.scale < _COLLAPSED_SCALE
        is_skipped_loss = reading.skipped and reading.bad_loss
        history.skipped_bad_losses = history.skipped_bad_losses + 1 if is_skipped_loss else 0
        if not (reading.bad_buffers or reading.bad_loss or is_collapsed) or self._is_ruined(update):
            return
        if reading.bad_buffers:
            self._on_bad_buffers(update, reading.bad_buffers)
        if reading.skipped:
            self._on_skip(update, reading, is_collapsed)
        elif reading.bad_loss:
            note = "The update's gradients were finite, so no weight was harmed."
            if found := self._on_bad_loss(update, reading.bad_loss, note, Gravity.MILD):
                self._count_bad_loss(update, found)

    def diagnose_trial(self, update: U) -> Diagnosis | None:
        """A line search's trial point will be gone by the time that its effect shows."""
        if self._is_ruined(update) or not self._is_due((update.site, "trial")):
            return None
        return self._adapter.diagnose(Symptom.GRADIENTS, update.bad, update)

    def recurs(self, place: object) -> str | None:
        """Count the finding that this place has given before, if it has one. Returns its id."""
        known = self._last.get(place)
        if known is None or not self._run.reporter.knows(known):
            return None
        self._run.reporter.recurred(known)
        return known

    def hold(
        self,
        place: object,
        diagnose: Callable[[], Diagnosis | None],
        gravity: Gravity,
        note: str = _UNSEEN,
    ) -> str | None:
        """Returns the id of the finding that now waits for what the program does."""
        if known := self.recurs(place):
            return known
        found = diagnose() if self._is_due(place) else None
        if found is None or not found.matters:
            return None
        self._last[place] = found.finding.id
        self._run.reporter.hold(found.finding, note, found.origin, gravity)
        return found.finding.id

    def finish(self) -> None:
        for finding_id, (history, first, last) in self._bad_losses.items():
            if first == 0 < last == history.step - 1:
                self._confirm_loss(finding_id, first, last)

    def _on_skip(self, update: U, reading: Reading, is_collapsed: bool) -> None:
        found = None
        if reading.bad_loss:
            note = "The GradScaler skipped that update, and the program went on."
            found = self._on_bad_loss(update, reading.bad_loss, note, Gravity.GRAVE)
        elif is_collapsed and reading.bad:
            update.bad = reading.bad
            diagnose = partial(self._adapter.diagnose, Symptom.GRADIENTS, reading.bad, update)
            found = self.hold(update.site, diagnose, Gravity.GRAVE, "")
        if found and (is_collapsed or update.history.skipped_bad_losses >= _SKIPS_IN_A_ROW):
            aftermath = "The GradScaler keeps skipping updates, and no scale cures this."
            self._run.reporter.escalate(found, f"{aftermath} The program went on.")

    def _on_bad_loss(self, update: U, loss: Any, note: str, gravity: Gravity) -> str | None:
        self._adapter.conclude(update, Outcome.HARMLESS)
        self._run.reporter.drop_tentative()
        # It may be that of an earlier batch, whose gradients the program then threw away.
        if self.was_tested() or any(ref is loss for ref, _ in self._tested):
            return None
        diagnose = partial(self._adapter.diagnose, Symptom.VALUE, loss, update)
        return self.hold((update.site, gravity), diagnose, gravity, note)

    def _count_bad_loss(self, update: U, finding_id: str) -> None:
        history, step = update.history, update.step
        owner, first, last = self._bad_losses.get(finding_id, (None, step, step))
        first = first if owner is history and step - last <= 1 else step
        self._bad_losses[finding_id] = (history, first, step)
        if step - first + 1 >= (_BAD_IN_A_ROW if first else _BAD_FROM_THE_START):
            self._confirm_loss(finding_id, first, step)

    def _confirm_loss(self, finding_id: str, first: int, last: int) -> None:
        aftermath = (
            f"The loss was not finite at any step from {first} to {last}. The gradients were, so "
            "no weight was harmed, and the program went on."
        )
        self._run.reporter.escalate(finding_id, aftermath)

    def _on_bad_buffers(self, update: U, buffers: Sequence[Any]) -> None:
        reporter, mends = self._run.reporter, False
        found = self._adapter.diagnose(Symptom.BUFFERS, buffers, update)
        if found and found.matters:
            aftermath = "No weight was harmed, and the program went on."
            reporter.publish(found.finding, aftermath, found.origin)
            mends = self._policy.mends_buffers(update, found.finding)
            for origin in () if mends else found.explains:
                reporter.explain(origin)
        self._adapter.after_bad_buffers(update, buffers, mend=mends)

    def _is_ruined(self, update: U) -> bool:
        return update.history.ruined or self._adapter.follows_ruin(update)

    def _is_due(self, place: object) -> bool:
        self._attempts[place] += 1
        return is_sampled(self._attempts[place], _FREE_ATTEMPTS)
