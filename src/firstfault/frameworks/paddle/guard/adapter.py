"""Paddle's side of the core's protocol: carry out what the fault policy decides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.diagnose.lookups import Lookups
from firstfault.frameworks.paddle.program.optimizers import Backup, Update, swapped_in
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call, Slot
from firstfault.training.adapter import OUT_OF_STEP, Adapter, Agreement, Outcome, Weights
from firstfault.training.diagnosis import Diagnosis, Repair, Symptom
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run

__tracebackhide__ = True  # For pytest.


def weights_of(recorder: Recorder, program: Program) -> Weights:
    return Weights(
        kinds_in=values.kinds_in,
        norm=lambda weight: values.norm([weight]),
        size=values.size_in_bytes,
        is_trained=lambda weight: not weight.stop_gradient,
        now=lambda: recorder.serial,
        was_set_since=program.was_written_since,
        unrecorded=recorder.unrecorded,
    )


class PaddleAdapter(Adapter[Update]):
    def __init__(
        self, run: Run, recorder: Recorder, program: Program, ruins: Ruins, lookups: Lookups
    ) -> None:
        self._run = run
        self._recorder = recorder
        self._program = program
        self._ruins, self._lookups = ruins, lookups

    def weights(self, update: Update) -> Sequence[Tensor]:
        return private.parameters(update.optimizer)

    def back_up(self, update: Update) -> Backup:
        return Backup(update.optimizer)

    def restore(self, update: Update) -> None:
        if update.backup and update.has_moved:
            update.backup.restore()
        self._recorder.step.restore_statistics()

    def diagnose(
        self, symptom: Symptom, subject: Any, update: Update | None, frames: Any = None
    ) -> Diagnosis | None:
        from firstfault.frameworks.paddle.diagnose.nonfinite import Investigation

        with self._recorder.unrecorded(), ExitStack() as undo:
            if symptom is Symptom.LAST_RESULT:
                slot = None if subject() is None else self._recorder.tape.find(subject())
                if slot is None or self.comes_of_ruin(results=[slot]):
                    return None
            if (
                update
                and update.backup
                and update.has_moved
                and update.bad
                and not update.evaluation
            ):
                undo.enter_context(update.backup.as_before())  # The step ran on those weights.
            inquiry = Investigation(self._run, self._recorder, self._program, update, frames)
            inquiries: dict[Symptom, Callable[[], Diagnosis]] = {
                Symptom.GRADIENTS: lambda: inquiry.gradients(self._lookups),
                Symptom.WEIGHTS: lambda: inquiry.arithmetic(subject),
                Symptom.BUFFERS: lambda: inquiry.buffers(subject),
                Symptom.VALUE: lambda: inquiry.values(subject),
                Symptom.LAST_RESULT: lambda: inquiry.values([slot] if slot else [], is_grave=True),
            }
            return inquiry.apart(inquiries[symptom])

    def repair(self, update: Update, repair: Repair, *, redo: bool) -> bool:
        from firstfault.frameworks.paddle.fixes.repair import put_on

        return put_on(self._recorder, update, repair)

    @contextmanager
    def as_before(self, update: Update, *, has_moved: bool) -> Iterator[None]:
        with (
            update.backup.as_before() if update.backup and has_moved else nullcontext(),
            swapped_in([*self._recorder.step.statistics.values()]),
        ):
            yield

    def follows_ruin(self, update: Update) -> bool:
        return self.comes_of_ruin(update.passes)

    def comes_of_ruin(self, roots: Sequence[Call] = (), results: Sequence[Slot] = ()) -> bool:
        """Whether these come of ruined weights, or a copy of some, or no weights that we see."""
        if not self._ruins.ever:
            return False
        calls = self._recorder.tape.select(roots, results, follow_bad=True)
        weights = [slot.pinned for call in calls for slot in call.inputs if slot.is_parameter]
        return not weights or any(map(self._is_ruined, weights))

    def conclude(self, update: Update, outcome: Outcome) -> None:
        self._recorder.tape.now.is_accounted = True
        if outcome is Outcome.STOPPED:
            update.close(self._recorder)
        elif outcome is Outcome.DROPPED:
            for parameter in update.parameters:
                parameter.clear_gradient()

    def is_result(self, value: Tensor) -> bool:
        slot = self._recorder.tape.find(value)
        return slot is not None and slot.pinned is None

    def after_bad_buffers(self, update: Update, buffers: Sequence[Any], *, mend: bool) -> None:
        if mend:
            self._recorder.step.restore_statistics()

    def agree(self, update: Update, reason_to_stop: str | None, diagnoses: bool) -> Agreement:
        if reason_to_stop is None and self._run.intervenes and private.has_peers():
            return Agreement(OUT_OF_STEP, True)
        return Agreement(reason_to_stop, diagnoses)

    def _is_ruined(self, weight: Tensor) -> bool:
        creation = self._program.creations.get(weight)
        is_own = creation and not self._program.last_write(weight)
        return self._ruins.includes(weight, creation.serial if creation and is_own else None)
