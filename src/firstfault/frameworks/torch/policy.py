"""--on-fault: what becomes of an update that would ruin the weights, or just has."""

from __future__ import annotations

import math
import threading
from contextlib import nullcontext
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.torch import values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.module_habits import restore_buffers
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.watched.fault_policy import OUT_OF_STEP, FaultPolicy, stopped

if TYPE_CHECKING:
    from firstfault.frameworks.torch.investigation import Diagnosis, Investigation
    from firstfault.frameworks.torch.ranks.council import Council
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.


class Policy(FaultPolicy):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher.process, lambda: watcher.verdicts)
        self._watcher = watcher

    def on_bad_gradients(
        self, recorder: Recorder, update: Update, *, has_moved: bool, operand: Ref | None = None
    ) -> None:
        """Returns with the update dropped, with its gradients repaired, or to let it go ahead."""
        if self.has_ruin:
            self._let_ruin(update, None)
            return
        reason = self._reason_to_stop(update, has_moved)
        wanted = self.wants_diagnosis(ending=reason is not None)
        council, reason = self._convene(update, reason, wanted)
        diagnosis = update.diagnosis
        if diagnosis is None and (council.diagnoses if council else wanted):
            with council.whole_model(update) if council else nullcontext():
                diagnosis = self._diagnose(recorder, update, operand, reason is not None)
        if council:
            loss = update.record.get("loss")
            diagnosis = council.blame(
                diagnosis, not math.isfinite(loss or 0.0), _may_repair(recorder)
            )
        if self.choice == "continue" and reason is None:
            self._let_ruin(update, diagnosis.finding if diagnosis else None)
        else:
            self._intervene(recorder, update, diagnosis, has_moved, reason, council)

    def on_spoiled_weights(
        self, recorder: Recorder, update: Update, spoiled: list[Tensor], may_stop: bool
    ) -> None:
        """The gradients were finite; the optimizer's own arithmetic was not."""
        from firstfault.frameworks.torch.optimizer_arithmetic import diagnose_update

        if self.has_ruin:
            self._let_ruin(update, None)
            return
        diagnosis = diagnose_update(self._watcher, update, spoiled)
        if diagnosis and may_stop and self.choice != "continue":
            council, reason = self._convene(update, self._reason_to_stop(update, True), True)
            agreed = (
                council.blame(diagnosis, False, _may_repair(recorder)) if council else diagnosis
            )
            self._intervene(recorder, update, agreed, True, reason, council)
            return
        if update.optimizer is not None:
            update.ledger.tolerate(filter(values.kinds_in, parameters_of(update.optimizer)))
        if diagnosis and may_stop:
            self._let_ruin(update, diagnosis.finding)
        elif diagnosis:
            verdicts, finding = self._watcher.verdicts, diagnosis.finding
            verdicts.publish(finding, "The program went on with these weights.")
            verdicts.explain(("source", finding.evidence.get("parameter")))

    def notice_recovery(self, update: Update) -> None:
        """The program may load sound weights over the ruined ones."""
        if not (update.bad or update.skipped):
            with self._watcher.aside():
                norms = values.read(values.start_norms(self._parameters(update)))
            update.ledger.ruined = not math.isfinite(sum(norms))

    def mends_buffers(self, recorder: Recorder, update: Update, finding: Finding | None) -> bool:
        """For buffers that went bad in a step which harms no weight."""
        if not self.intervenes or self._reason_to_stop(update, has_moved=False) is not None:
            return False
        restore_buffers(recorder.clean_buffers)
        deed = "put the buffers back as they were before the step"
        self.announce(update.step, "skip", deed, finding)
        return True

    def _reason_to_stop(self, update: Update, has_moved: bool) -> str | None:
        return self.reason_to_stop(update.ledger, can_undo=bool(update.backup) or not has_moved)

    def _convene(
        self, update: Update, reason: str | None, diagnoses: bool
    ) -> tuple[Council | None, str | None]:
        """With other ranks, one's reason to stop is everyone's."""
        peers, parameters = self._watcher.peers, self._parameters(update)
        if peers is None:
            return None, reason
        from firstfault.frameworks.torch.ranks.council import convene

        if council := convene(peers, update, parameters, reason, diagnoses):
            return council, council.reason_to_stop
        if reason is None and self.intervenes and peers.sharing(parameters):
            reason = OUT_OF_STEP
        return None, reason

    def _diagnose(
        self, recorder: Recorder, update: Update, operand: Ref | None, ending: bool
    ) -> Diagnosis | None:
        from firstfault.frameworks.torch.investigation import Investigation, investigate_aside

        def inquire(inquiry: Investigation) -> Diagnosis:
            return (
                inquiry.value(operand)
                if operand and not update.bad
                else inquiry.gradients(update.bad)
            )

        moved = None
        if update.backup and not update.evaluation:  # The step ran on the earlier weights.
            moved = update.backup.of_the_same_weights()
            update.backup.restore_weights()
        try:
            if ending:
                return inquire(Investigation(self._watcher, recorder, update, ending=True))
            return investigate_aside(self._watcher, recorder, update, inquire)
        finally:
            if moved:
                moved.restore_weights()

    def _parameters(self, update: Update) -> list[Tensor]:
        optimizer = update.optimizer
        return parameters_of(optimizer) if optimizer else self._watcher.manual.parameters()

    def _let_ruin(self, update: Update, finding: Finding | None) -> None:
        self.let_ruin(update.ledger, finding, update.place)
        if finding:
            self._watcher.audit.retire()

    def _intervene(
        self,
        recorder: Recorder,
        update: Update,
        diagnosis: Diagnosis | None,
        has_moved: bool,
        reason_to_stop: str | None,
        council: Council | None,
    ) -> None:
        from firstfault.frameworks.torch.cure.repair import is_setting, put_on, repair

        finding = self.to_report(diagnosis.finding if diagnosis else None, update.ledger)
        if update.backup:
            update.backup.restore()
        restore_buffers(recorder.clean_buffers)
        if reason_to_stop is not None:
            self._stop(update, finding, has_moved, reason_to_stop, council)
        self._watcher.suspicions.account_for(recorder)
        update.dropped, redone = True, False
        cure = diagnosis.cure if diagnosis and _may_repair(recorder) else None
        remedy, lasts = (cure.summary, cure.lasts) if cure else (None, False)
        if council and not (cure and council.is_unanimous and is_setting(cure)):
            # A redone step would need another all-reduce, so only later steps are protected.
            remedy, lasts = council.remedy or remedy, council.remedy is not None
            if lasts and cure and cure.lasts and not is_setting(cure):
                put_on(recorder, cure)
        elif diagnosis and cure and (redone := repair(recorder, update, diagnosis)):
            update.dropped = update.retried = has_moved
            update.bad, update.diagnosis = (), None
        if update.dropped and not update.retried:
            _clear_gradients(self._parameters(update))
        self.went_on(
            update.step,
            finding,
            update.place,
            remedy=remedy,
            lasts=lasts,
            redone=redone,
            kept="weights, buffers and optimizer state"
            if update.optimizer
            else "weights and buffers",
            agreed=bool(council and council.is_everyone),
        )

    def _stop(
        self,
        update: Update,
        finding: Finding | None,
        has_moved: bool,
        reason: str,
        council: Council | None,
    ) -> NoReturn:
        def save() -> str | None:
            saved = self._watcher.saver.save_last_clean(together=council is not None)
            return next(iter(council.hear("saved", saved).values()), None) if council else saved

        place, is_clean = update.place, bool(update.backup) or not has_moved
        aftermath = stopped(place, has_moved=has_moved, is_restored=is_clean)
        if not is_clean and update.evaluation:
            aftermath = f"Stopped inside the update{place}, with the weights at a trial point."
        elif not is_clean and update.optimizer is None:
            aftermath = f"Stopped inside the update{place}, before it wrote the bad value."
        elif update.late and not has_moved:
            aftermath = _held_back(place, update.late.later)
        try:
            self.stop(update.step, finding, aftermath, reason, save if is_clean else None)
        finally:
            if council:
                council.adjourn()


def _held_back(place: str, later: int) -> str:
    others = f" and the {later} after it" if later else ""
    return (
        f"The device held back the update{place}{others}, so no weight changed. The program had "
        "gone on meanwhile, and its random state and learning rate with it."
    )


def _may_repair(recorder: Recorder) -> bool:
    """A redone step would bypass a GradScaler's unscaling."""
    return threading.current_thread() is threading.main_thread() and not recorder.scaled


def _clear_gradients(parameters: list[Tensor]) -> None:
    """Zeros, not None: the program may read them before it clears them itself."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach().zero_()
