"""--on-fault: what becomes of an update that would ruin the weights, or just has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from paddle import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.paddle import private, remedies, values
from firstfault.frameworks.paddle.kernels import RUNS_USER_CODE
from firstfault.frameworks.paddle.ledger import Update, swapped_in
from firstfault.frameworks.paddle.tape import Call, Slot
from firstfault.watched.fault_policy import FaultPolicy, stopped
from firstfault.watched.identity import IdentityMap
from firstfault.watched.ruins import Probes

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.investigation import Diagnosis, Investigation
    from firstfault.frameworks.paddle.watcher import Watcher

__tracebackhide__ = True  # For pytest.


class Policy(FaultPolicy):
    def __init__(self, watcher: Watcher) -> None:
        probes = Probes(_is_spoiled, lambda weight: values.norm([weight]))
        super().__init__(watcher.process, lambda: watcher.verdicts, probes)
        self._watcher = watcher
        self._trained_since: IdentityMap[int] = IdentityMap()
        self._ruined_as = 0

    def before_first_update(self, update: Update) -> None:
        recorder, carries_on = self._watcher.recorder, False
        for parameter in private.parameters(update.optimizer):
            since, write = self._trained_since.get(parameter), recorder.writes.get(parameter)
            carries_on |= since is not None and not (write and write.serial > since)
            self._trained_since.put(parameter, recorder.serial)
        self.sweep.join(update.ledger, recorder.serial, carries_on=carries_on)
        trained = (p for p in private.parameters(update.optimizer) if not p.stop_gradient)
        self.ruins.before_first_update(update.ledger, trained)

    def after_update(self, update: Update) -> None:
        """Of an optimizer whose weights are ruined, or have just been put back."""
        weights = sorted(update.parameters, key=values.size_in_bytes)
        # An infinity that was there before is meant to be.
        tolerated = update.ledger.tolerated
        suspects = (
            w for w in weights if id(w) not in tolerated or values.NAN in values.kinds_in(w)
        )
        was_clean = not (update.bad or update.skipped or update.dropped)
        self.ruins.after_update(update.ledger, suspects, was_clean=was_clean)

    def follows_ruin(self, roots: Sequence[Call] = (), results: Sequence[Slot] = ()) -> bool:
        """Whether these come of ruined weights, or a copy of some, or no weights that we see."""
        if not self.ruins.ever:
            return False
        calls = self._watcher.recorder.tape.select(roots, results, follow_bad=True)
        slots = [slot for call in calls for slot in call.inputs if slot.is_parameter]
        return not slots or any(self._is_ruined(slot.pinned) for slot in slots)

    def _is_ruined(self, weight: Tensor) -> bool:
        kinds, watcher = values.kinds_in(weight), self._watcher
        if not kinds or self.ruins.holds(weight):
            return bool(kinds)
        creation = watcher.creations.get(weight)
        is_own = creation and creation[1] > self._ruined_as and not watcher.last_write(weight)
        return values.NAN in kinds and not is_own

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
        if not ledger.ruined and update.bad and self.follows_ruin(update.passes):
            self.ruins.add(ledger, None)
        if ledger.ruined:
            return
        can_undo = backup is not None or not has_moved
        reason = self.reason_to_stop(ledger, can_undo=can_undo, is_alone=not private.has_peers())
        diagnosis, update.trial = update.diagnosis, self.trial_of(ledger)
        if diagnosis is None and self.wants_diagnosis(ledger, ending=reason is not None):
            diagnosis = self._diagnose(update, has_moved, inquire)
        finding = self.to_report(diagnosis.finding if diagnosis else None, ledger)
        watcher.recorder.tape.now.is_accounted = True

        def save() -> str | None:
            with (
                backup.as_before() if backup and has_moved else nullcontext(),
                swapped_in([*watcher.updates.statistics.values()]),
            ):
                return watcher.saver.save_last_clean()

        saving = save if can_undo and (finding or self.intervenes) else None
        if self.choice == "continue":
            self.let_ruin(ledger, finding, update.place, saving)
            self._ruined_as = watcher.recorder.serial
            return
        if backup and has_moved:
            backup.restore()
        watcher.updates.restore_statistics()
        if reason is not None:
            aftermath = stopped(update.place, has_moved=has_moved, is_restored=can_undo)
            try:
                self.stop(ledger, update.step, finding, aftermath, reason, saving)
            finally:
                watcher.updates.close(update)  # The program may catch the exception, and go on.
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
    ) -> Diagnosis | None:
        from firstfault.frameworks.paddle.investigation import investigate

        backup = update.backup if has_moved and update.bad and not update.evaluation else None
        with backup.as_before() if backup else nullcontext():  # The step ran on earlier weights.
            return investigate(self._watcher, update, inquire)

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


def _is_spoiled(weight: Tensor) -> bool:
    return bool(values.kinds_in(weight))


def _lasts(diagnosis: Diagnosis) -> bool:
    """A changed operand does not reach inside `to_static` code or `recompute`."""
    assert diagnosis.cure and diagnosis.scene
    is_opaque = any(call.kernel.kind in RUNS_USER_CODE for call in diagnosis.scene.calls)
    return diagnosis.cure.change.clipped_layer is not None or not is_opaque
