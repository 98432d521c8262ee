"""--on-fault: what becomes of an update that would ruin the weights, or just has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from paddle import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.paddle import private, remedies, values
from firstfault.frameworks.paddle.kernels import RUNS_USER_CODE
from firstfault.frameworks.paddle.ledger import Update
from firstfault.watched.fault_policy import FaultPolicy, stopped

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.investigation import Diagnosis, Investigation
    from firstfault.frameworks.paddle.watcher import Watcher

__tracebackhide__ = True  # For pytest.


class Policy(FaultPolicy):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher.process, lambda: watcher.verdicts)
        self._watcher = watcher

    def on_bad_gradients(self, update: Update, *, has_moved: bool) -> None:
        """Returns with the update dropped, with its gradients repaired, or to let it go ahead."""
        self._handle(update, has_moved, lambda inquiry: inquiry.gradients())

    def on_spoiled_weights(self, update: Update, spoiled: Sequence[Tensor]) -> None:
        self._handle(update, True, lambda inquiry: inquiry.arithmetic(spoiled))

    def mend_statistics(self, update: Update, finding: Finding) -> None:
        """For statistics that went bad in a step which harms no weight."""
        if (
            self.intervenes
            and self.reason_to_stop(update.ledger, can_undo=True, is_alone=True) is None
        ):
            self._watcher.updates.restore_statistics()
            deed = "put the buffers back as they were before the step"
            self.announce(update.step, "skip", deed, finding)

    def _handle(
        self, update: Update, has_moved: bool, inquire: Callable[[Investigation], Diagnosis]
    ) -> None:
        watcher, ledger, backup = self._watcher, update.ledger, update.backup
        if self.has_ruin:
            self.let_ruin(ledger, None, update.place)
            return
        can_undo = backup is not None or not has_moved
        reason = self.reason_to_stop(ledger, can_undo=can_undo, is_alone=not private.has_peers())
        diagnosis = update.diagnosis
        if diagnosis is None and self.wants_diagnosis(ending=reason is not None):
            diagnosis = self._diagnose(update, has_moved, inquire)
        finding = self.to_report(diagnosis.finding if diagnosis else None, ledger)
        watcher.recorder.tape.now.is_accounted = True
        if self.choice == "continue":
            self.let_ruin(ledger, finding, update.place)
            return
        if backup and has_moved:
            backup.restore()
        watcher.updates.restore_statistics()
        if reason is not None:
            aftermath = stopped(update.place, has_moved=has_moved, is_restored=can_undo)
            save = watcher.saver.save_last_clean if can_undo else None
            self.stop(update.step, finding, aftermath, reason, save)
        cure = diagnosis.cure if diagnosis and self.choice == "repair" else None
        redone = bool(diagnosis and cure and self._repair(update, diagnosis, has_moved))
        if not redone:
            update.dropped = True
            for parameter in update.parameters:
                parameter.clear_gradient()
        remedy = cure.summary if cure else None
        lasts = bool(diagnosis and cure and _lasts(diagnosis))
        self.went_on(update.step, finding, update.place, remedy=remedy, lasts=lasts, redone=redone)

    def _diagnose(
        self, update: Update, has_moved: bool, inquire: Callable[[Investigation], Diagnosis]
    ) -> Diagnosis:
        from firstfault.frameworks.paddle.investigation import Investigation

        inquiry = Investigation(self._watcher, update)
        if not (has_moved and update.bad and update.backup and not update.evaluation):
            return inquire(inquiry)
        with update.backup.as_before():  # The step ran on the earlier weights.
            return inquire(inquiry)

    def _repair(self, update: Update, diagnosis: Diagnosis, has_moved: bool) -> bool:
        """Put the remedy on. Returns whether the update can now be made."""
        cure, scene, recorder = diagnosis.cure, diagnosis.scene, self._watcher.recorder
        assert cure and scene
        change = cure.change
        # A redone step would bypass a GradScaler's unscaling, and hooks on the parameters.
        is_plain = not (has_moved or update.was_scaled or recorder.hooks_parameters)
        replay = scene.play(change) if is_plain and update.is_whole else None
        if change.clipped_layer is not None:
            remedies.ErrorClipping(change.clipped_layer, change.threshold)
        elif _lasts(diagnosis):
            recorder.rewrites[:0] = change.rewrites
        if replay is None or replay.is_partial or not (result := scene.result(replay)).is_clean:
            return False
        redone = [replay.gradient_of(parameter) for parameter in update.parameters]
        if not all(found is None or found.is_dense() for found in (*redone, *update.gradients)):
            return False
        for parameter, live, found in zip(update.parameters, update.gradients, redone, strict=True):
            if found is None:
                parameter.clear_gradient()
            else:
                values.overwrite(live, found)
        for live, _ in self._watcher.updates.statistics.values():
            if (copy := replay.copy_of(live)) is not None:
                values.overwrite(live, copy)
        for slot, found in replay.made.items():  # The loss, or a state that is carried on.
            live = slot.ref()
            is_writable = live is not None and slot.pinned is None and live.is_contiguous()
            if is_writable and set(values.kinds_in(live)) - set(values.kinds_in(found)):
                values.overwrite(live, found.detach().contiguous())
        update.bad = ()
        update.record |= {"loss": result.loss, "gradient_norm": result.gradient_norm}
        return True


def _lasts(diagnosis: Diagnosis) -> bool:
    """A changed operand does not reach inside `to_static` code or `recompute`."""
    assert diagnosis.cure and diagnosis.scene
    is_opaque = any(call.kernel.kind in RUNS_USER_CODE for call in diagnosis.scene.calls)
    return diagnosis.cure.change.clipped_layer is not None or not is_opaque
