"""--on-fault: what becomes of an update that would ruin the weights, or just has."""

from __future__ import annotations

import math
import threading
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.inheritance import Inheritance
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.module_habits import copy_again, restore_buffers
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.watched.fault_policy import OUT_OF_STEP, FaultPolicy, stopped
from firstfault.watched.ruins import Probes

if TYPE_CHECKING:
    from firstfault.frameworks.torch.investigation import Diagnosis, Investigation
    from firstfault.frameworks.torch.ranks.council import Council
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.


class Policy(FaultPolicy):
    def __init__(self, watcher: Watcher) -> None:
        probes = Probes(_is_spoiled, _norm, watcher.parameters.was_initialised)
        super().__init__(watcher.process, lambda: watcher.verdicts, probes)
        self._watcher = watcher
        self.inheritance = Inheritance(self.ruins, watcher.parameters)

    def forget_tensors(self) -> None:
        self.ruins.forget_tensors()
        self.inheritance.forget_tensors()

    def before_first_update(self, update: Update) -> None:
        now = self._watcher.parameters.tick()
        carries_on = self.inheritance.carries_on(self._parameters(update), now)
        if self._watcher.peers:
            self.sweep.rank = str(self._watcher.peers.rank)
        self.sweep.join(update.ledger, now, carries_on=carries_on)
        with self._watcher.aside(), private.without_torch_function():
            trained = (p for p in self._parameters(update) if p.requires_grad)
            self.ruins.before_first_update(update.ledger, trained)

    def on_bad_gradients(
        self, recorder: Recorder, update: Update, *, has_moved: bool, operand: Ref | None = None
    ) -> None:
        """Returns with the update dropped, with its gradients repaired, or to let it go ahead."""
        if self._only_follows(recorder, update):
            return
        reason = self._reason_to_stop(update, has_moved)
        wanted = self.wants_diagnosis(update.ledger, ending=reason is not None)
        council, reason = self._convene(update, reason, wanted)
        diagnosis, update.trial = update.diagnosis, self.trial_of(update.ledger)
        if diagnosis is None and (council.diagnoses if council else wanted):
            with council.whole_model(update) if council else nullcontext():
                diagnosis = self._diagnose(recorder, update, operand)
        if council:
            loss = update.record.get("loss")
            diagnosis = council.blame(
                diagnosis, not math.isfinite(loss or 0.0), _may_repair(recorder)
            )
        if self.choice == "continue" and reason is None:
            self._let_ruin(recorder, update, diagnosis, has_moved, council)
        else:
            self._intervene(recorder, update, diagnosis, has_moved, reason, council)

    def on_spoiled_weights(
        self, recorder: Recorder, update: Update, spoiled: list[Tensor], may_stop: bool
    ) -> None:
        """The gradients were finite; the optimizer's own arithmetic was not."""
        from firstfault.frameworks.torch.investigation import diagnose_aside
        from firstfault.frameworks.torch.optimizer_arithmetic import diagnose_update

        watcher, ledger, diagnosis = self._watcher, update.ledger, None
        if self.wants_diagnosis(ledger, ending=False):
            diagnosis = diagnose_aside(
                watcher, update, partial(diagnose_update, watcher, update, spoiled)
            )
        if diagnosis is None and not any(values.NAN in values.kinds_in(p) for p in spoiled):
            ledger.tolerate(filter(values.kinds_in, self._parameters(update) or spoiled))
        elif may_stop and self.choice != "continue":
            council, reason = self._convene(update, self._reason_to_stop(update, True), True)
            agreed = (
                council.blame(diagnosis, False, _may_repair(recorder)) if council else diagnosis
            )
            self._intervene(recorder, update, agreed, True, reason, council)
        else:
            self._let_ruin(recorder, update, diagnosis, True, None)
            self.ruins.after_update(ledger, spoiled, was_clean=False)

    def after_update(self, update: Update) -> None:
        """Of an optimizer whose weights are ruined, or have just been put back."""
        ledger = update.ledger
        was_clean = not (update.bad or update.skipped or update.dropped)
        if ledger.party and not was_clean:
            return  # One rank's shard may be finite, and all must think alike.
        with self._watcher.aside(), private.without_torch_function():
            weights = sorted(self._parameters(update), key=Tensor.numel)
            # An infinity that was there before is meant to be.
            suspects = (
                w
                for w in weights
                if id(w) not in ledger.tolerated or values.NAN in values.kinds_in(w)
            )
            self.ruins.after_update(ledger, suspects, was_clean=was_clean)

    def look_for_recovery(self, trial: int | None = None) -> None:
        if self.ruins.ever:
            with self._watcher.aside(), private.without_torch_function():
                self.ruins.refresh(trial)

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
        self, recorder: Recorder, update: Update, operand: Ref | None
    ) -> Diagnosis | None:
        from firstfault.frameworks.torch.investigation import investigate_aside

        def inquire(inquiry: Investigation) -> Diagnosis:
            return (
                inquiry.value(operand)
                if operand and not update.bad
                else inquiry.gradients(update.bad)
            )

        backup = None if update.evaluation else update.backup
        with backup.in_place() if backup else nullcontext():  # The step ran on the earlier weights.
            return investigate_aside(self._watcher, recorder, update, inquire)

    def _parameters(self, update: Update) -> list[Tensor]:
        optimizer = update.optimizer
        return parameters_of(optimizer) if optimizer else self._watcher.manual.parameters()

    def _only_follows(self, recorder: Recorder, update: Update) -> bool:
        """Whether these gradients come of weights that were ruined before."""
        if not update.ledger.ruined and self.inheritance.follows_ruin(recorder.tape):
            self.ruins.add(update.ledger, None)
        return update.ledger.ruined

    def _let_ruin(
        self,
        recorder: Recorder,
        update: Update,
        diagnosis: Diagnosis | None,
        has_moved: bool,
        council: Council | None,
    ) -> None:
        def save() -> str | None:
            with ExitStack() as undo:
                if update.backup and has_moved:
                    undo.enter_context(update.backup.in_place())
                undo.callback(restore_buffers, copy_again(recorder.clean_buffers))
                restore_buffers(recorder.clean_buffers)
                return self._save(council)

        is_saved = (council.diagnoses if council else diagnosis) and (
            update.backup or not has_moved
        )
        finding = diagnosis.finding if diagnosis else None
        self.let_ruin(update.ledger, finding, update.place, save if is_saved else None)
        self.inheritance.ruined_at, update.ledger.calm = self._watcher.parameters.tick(), None
        self._watcher.audit.forget_tensors()

    def _save(self, council: Council | None) -> str | None:
        saved = self._watcher.saver.save_last_clean(together=council is not None)
        return next(iter(council.hear("saved", saved).values()), None) if council else saved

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
        place, is_clean = update.place, bool(update.backup) or not has_moved
        is_saved = is_clean and (council.diagnoses if council else finding or self.intervenes)
        aftermath = stopped(place, has_moved=has_moved, is_restored=is_clean)
        if not is_clean and update.evaluation:
            aftermath = f"Stopped inside the update{place}, with the weights at a trial point."
        elif not is_clean and update.optimizer is None:
            aftermath = f"Stopped inside the update{place}, before it wrote the bad value."
        elif update.late and not has_moved:
            aftermath = _held_back(place, update.late.later)
        try:
            save = partial(self._save, council) if is_saved else None
            self.stop(update.ledger, update.step, finding, aftermath, reason, save)
        finally:
            self._watcher.after_stop(update, is_clean)
            if council:
                council.adjourn()


def _is_spoiled(weight: Tensor) -> bool:
    return bool(values.kinds_in(weight))


def _norm(weight: Tensor) -> float:
    local = values.floats(weight)
    return math.nan if local is None else float(local.detach().float().norm())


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
