"""--on-fault: what becomes of an update that would ruin the weights, or just has."""

from __future__ import annotations

import math
import threading
import weakref
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.torch import values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.ledger import Ledger, Update
from firstfault.frameworks.torch.module_habits import restore_buffers
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.watch.audit_schedule import is_sampled

if TYPE_CHECKING:
    from firstfault.frameworks.torch.investigation import Diagnosis, Investigation
    from firstfault.frameworks.torch.ranks.council import Council
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

# So many faults within so many updates of one optimizer end the interventions.
_TOO_MANY = ((5, 5), (20, 100))
_FREE_DIAGNOSES = 20
_WENT_ON = "and the program went on."


class Policy:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.choice = watcher.process.settings.on_fault
        self.intervenes = self.choice in ("skip", "repair")
        self._faults = 0
        self._first: dict[str, Finding] = {}
        self._ruined: weakref.WeakSet[Ledger] = weakref.WeakSet()
        self._has_saved = False

    @property
    def has_ruin(self) -> bool:
        """Some weights are NaN by the user's choice, so any further NaN may follow from them."""
        return any(ledger.ruined for ledger in self._ruined)

    def on_bad_gradients(
        self, recorder: Recorder, update: Update, *, has_moved: bool, operand: Ref | None = None
    ) -> None:
        """Returns with the update dropped, with its gradients repaired, or to let it go ahead."""
        if self.has_ruin:
            self._let_ruin(update, None)
            return
        reason = self._reason_to_stop(update, has_moved)
        self._faults += 1
        is_first_stop = reason is not None and not self._watcher.verdicts.stopped
        wanted = self.choice == "repair" or is_first_stop
        wanted = wanted or is_sampled(self._faults, _FREE_DIAGNOSES)
        council, reason = self._convene(update, reason, wanted)
        diagnosis = update.diagnosis
        if diagnosis is None and (council.diagnoses if council else wanted):
            with council.whole_model(update) if council else nullcontext():
                diagnosis = self._diagnose(recorder, update, operand, reason is not None)
        if council:
            loss = update.record.get("loss")
            diagnosis = council.blame(diagnosis, not math.isfinite(loss or 0.0))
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
            agreed = council.blame(diagnosis, False) if council else diagnosis
            self._intervene(recorder, update, agreed, True, reason, council)
            return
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
        self._announce(update, "skip", "put the buffers back as they were before the step", finding)
        return True

    def _reason_to_stop(self, update: Update, has_moved: bool) -> str | None:
        """None to go on; empty where stopping is what was asked for."""
        if not self.intervenes:
            return "" if self.choice == "stop" else None
        faults = update.ledger.faults
        faults.append(update.step)
        for count, within in _TOO_MANY:
            if len(faults) >= count and update.step - faults[-count] < within:
                return f"Faults keep coming: {count} in {within} updates."
        if has_moved and update.backup is None:
            return "No copy of the weights was kept, so the update could not be dropped."
        return None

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
            reason = "Not every rank met this fault, and one alone must not drop an update."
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
        watcher = self._watcher
        update.ledger.ruined = True
        self._ruined.add(update.ledger)
        if finding:
            watcher.verdicts.drop_held()
            watcher.verdicts.publish(finding, f"The update{update.place} went ahead, as asked.")
            watcher.audit.retire()
            watcher.process.gap("silent faults, once the weights were ruined")

    def _intervene(
        self,
        recorder: Recorder,
        update: Update,
        diagnosis: Diagnosis | None,
        has_moved: bool,
        reason_to_stop: str | None,
        council: Council | None,
    ) -> None:
        watcher, finding = self._watcher, self._as_first(diagnosis.finding) if diagnosis else None
        follows_fault = update.step - 1 in update.ledger.faults
        if finding and finding.reproduced is False and follows_fault and self._first:
            finding = None  # Most likely the last one's NaN, carried on in a hidden state.
        if update.backup:
            update.backup.restore()
        restore_buffers(recorder.clean_buffers)
        if reason_to_stop is not None:
            self._stop(update, finding, has_moved, reason_to_stop, council)
        watcher.suspicions.account_for(recorder)
        kept = "weights, buffers and optimizer state" if update.optimizer else "weights and buffers"
        action, deed = "skip", f"dropped the update; {kept} are as before"
        aftermath = f"The update{update.place} was dropped, {_WENT_ON}"
        update.dropped = True
        from firstfault.frameworks.torch.cure.repair import is_setting, put_on, repair

        cure = diagnosis.cure if diagnosis and self._may_repair(recorder) else None
        if council and not (cure and council.is_unanimous and is_setting(cure)):
            # A redone step would need another all-reduce, so only later steps are protected.
            if council.remedy:
                action, deed = (
                    "repair",
                    f"dropped the update, and put a remedy on: {council.remedy}",
                )
                if cure and cure.lasts and not is_setting(cure):
                    put_on(recorder, cure)
        elif diagnosis and cure:
            remedy = cure.summary
            if repair(recorder, update, diagnosis):
                update.dropped = update.retried = has_moved
                update.bad, update.diagnosis = (), None
                stays = ", which stays on" if cure.lasts else ""
                action, deed = "repair", f"redid the step with a remedy{stays}: {remedy}"
                aftermath = f"The step was redone with this fix, {_WENT_ON}"
            elif cure.lasts:
                action, deed = "repair", f"dropped the update, and put a remedy on: {remedy}"
        if self.choice == "repair" and action == "skip" and not cure:
            deed += "; there is no proved remedy that can be put on"
        if update.dropped and not update.retried:
            _clear_gradients(self._parameters(update))
        if finding:
            watcher.verdicts.publish(self._first.setdefault(finding.id, finding), aftermath)
        self._announce(update, action, deed, finding, bool(council and council.is_everyone))

    def _as_first(self, finding: Finding) -> Finding:
        """In one explosion, which operation overflows first is chance."""
        cause = (finding.rule, finding.location, finding.module, finding.title)
        same = (f for f in self._first.values() if (f.rule, f.location, f.module, f.title) == cause)
        return next(same, finding)

    @staticmethod
    def _may_repair(recorder: Recorder) -> bool:
        """A redone step would bypass a GradScaler's unscaling."""
        is_main = threading.current_thread() is threading.main_thread()
        return is_main and not recorder.scaled

    def _announce(
        self, update: Update, action: str, text: str, finding: Finding | None, agreed: bool = False
    ) -> None:
        self._watcher.process.channel.send(
            "intervention",
            agreed=agreed,
            action=action,
            step=update.step,
            text=text,
            finding=finding and finding.id,
        )

    def _stop(
        self,
        update: Update,
        finding: Finding | None,
        has_moved: bool,
        reason: str,
        council: Council | None,
    ) -> NoReturn:
        watcher, place = self._watcher, update.place
        if not has_moved:
            aftermath = f"Stopped before the update{place}; it changed no weight."
        elif update.backup:
            aftermath = f"Stopped at the update{place}; the weights were put back."
        elif update.evaluation:
            aftermath = f"Stopped inside the update{place}, with the weights at a trial point."
        elif update.optimizer is None:
            aftermath = f"Stopped inside the update{place}, before it wrote the bad value."
        else:
            aftermath = f"Stopped after the update{place}; the weights are already spoiled."
        if finding and finding.id in self._first:
            watcher.verdicts.recurred(finding.id)
        finding = finding or next(reversed(self._first.values()), None)
        is_revised = bool(finding and finding.id in self._first)
        if finding:
            finding = self._first.pop(finding.id, finding)
            if not self._has_saved and (update.backup or not has_moved):
                self._has_saved = True
                saved = watcher.saver.save_last_clean(together=council is not None)
                told = council.hear("saved", saved).values() if council else ()
                finding = replace(finding, saved=next(iter(told), saved))
        if reason:
            aftermath = f"{reason} At step {update.step}: s{aftermath[1:]}"
        try:
            watcher.verdicts.stop(finding, aftermath, revised=is_revised)
        finally:
            if council:
                council.adjourn()


def _clear_gradients(parameters: list[Tensor]) -> None:
    """Zeros, not None: the program may read them before it clears them itself."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach().zero_()
