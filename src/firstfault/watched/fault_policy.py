"""--on-fault, apart from the tensors: when to give up, and what to say of each intervention."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from firstfault.findings import Finding
from firstfault.watched.audit_schedule import is_sampled
from firstfault.watched.history import History
from firstfault.watched.process import Process
from firstfault.watched.verdicts import Verdicts

__tracebackhide__ = True  # For pytest.

# So many faults within so many updates of one optimizer end the interventions.
_TOO_MANY = ((5, 5), (20, 100))
_FREE_DIAGNOSES = 20
OUT_OF_STEP = "The other ranks may not have seen this fault, so the update was not dropped."
_WENT_ON = "and the program went on."


class FaultPolicy:
    """`place` is where the update is made, as in " at line 5"."""

    def __init__(self, process: Process, verdicts: Callable[[], Verdicts]) -> None:
        self._process = process
        self._verdicts = verdicts  # A forked child has its own.
        self.choice = process.settings.on_fault
        self.intervenes = self.choice in ("skip", "repair")
        self._faults = 0
        self._first: dict[str, Finding] = {}
        self._ruined: weakref.WeakSet[History] = weakref.WeakSet()
        self._has_saved = False

    @property
    def has_ruin(self) -> bool:
        """Some weights are NaN by the user's choice, so any further NaN may follow from them."""
        return any(history.ruined for history in self._ruined)

    def reason_to_stop(
        self, history: History, *, can_undo: bool, is_alone: bool = True
    ) -> str | None:
        """None to go on; empty where stopping is what was asked for."""
        if not self.intervenes:
            return "" if self.choice == "stop" else None
        faults = history.faults
        faults.append(history.step)
        for count, within in _TOO_MANY:
            if len(faults) >= count and history.step - faults[-count] < within:
                return f"Faults keep coming: {count} in {within} updates."
        if not can_undo:
            return "No copy of the weights was kept, so the update could not be dropped."
        return None if is_alone else OUT_OF_STEP

    def wants_diagnosis(self, *, ending: bool) -> bool:
        self._faults += 1
        is_first_stop = ending and not self._verdicts().stopped
        return self.choice == "repair" or is_first_stop or is_sampled(self._faults, _FREE_DIAGNOSES)

    def to_report(self, finding: Finding | None, history: History) -> Finding | None:
        if finding is None:
            return None
        if finding.reproduced is False and history.step - 1 in history.faults and self._first:
            return None  # Most likely the last one's NaN, carried on in a hidden state.
        # In one explosion, which operation overflows first is chance.
        cause = (finding.rule, finding.location, finding.module, finding.title)
        same = (f for f in self._first.values() if (f.rule, f.location, f.module, f.title) == cause)
        return next(same, finding)

    def let_ruin(self, history: History, finding: Finding | None, place: str) -> None:
        history.ruined = True
        self._ruined.add(history)
        if finding:
            self._verdicts().drop_held()
            self._verdicts().publish(finding, f"The update{place} went ahead, as asked.")
            self._process.gap("silent faults, once the weights were ruined")

    def went_on(
        self,
        step: int,
        finding: Finding | None,
        place: str,
        *,
        remedy: str | None = None,
        lasts: bool = False,
        redone: bool = False,
        kept: str = "weights, buffers and optimizer state",
        agreed: bool = False,
    ) -> None:
        action, deed = "skip", f"dropped the update; {kept} are as before"
        aftermath = f"The update{place} was dropped, {_WENT_ON}"
        if redone:
            stays = ", which stays on" if lasts else ""
            action, deed = "repair", f"redid the step with a remedy{stays}: {remedy}"
            aftermath = f"The step was redone with this fix, {_WENT_ON}"
        elif lasts:
            action, deed = "repair", f"dropped the update, and put a remedy on: {remedy}"
        elif self.choice == "repair" and remedy is None:
            deed += "; there is no proved remedy that can be put on"
        if finding:
            self._verdicts().publish(self._first.setdefault(finding.id, finding), aftermath)
        self.announce(step, action, deed, finding, agreed=agreed)

    def announce(
        self, step: int, action: str, text: str, finding: Finding | None, *, agreed: bool = False
    ) -> None:
        """With `agreed`, every rank says the same, and the launcher listens to one."""
        self._process.channel.send(
            "intervention",
            agreed=agreed,
            action=action,
            step=step,
            text=text,
            finding=finding and finding.id,
        )

    def stop(
        self,
        step: int,
        finding: Finding | None,
        aftermath: str,
        reason: str,
        save: Callable[[], str | None] | None,
    ) -> NoReturn:
        """`save` is None where the clean state is gone."""
        verdicts = self._verdicts()
        if finding and finding.id in self._first:
            verdicts.recurred(finding.id)
        finding = finding or next(reversed(self._first.values()), None)
        is_revised = bool(finding and verdicts.has_published(finding.id) and not verdicts.stopped)
        if finding:
            finding = self._first.pop(finding.id, finding)
            if save and not self._has_saved:
                self._has_saved = True
                finding = replace(finding, saved=save())
        if reason:
            aftermath = f"{reason} At step {step}: s{aftermath[1:]}"
        verdicts.stop(finding, aftermath, revised=is_revised)


def stopped(place: str, *, has_moved: bool, is_restored: bool) -> str:
    if not has_moved:
        return f"Stopped before the update{place}; it changed no weight."
    if is_restored:
        return f"Stopped at the update{place}; the weights were put back."
    return f"Stopped after the update{place}; the weights are already spoiled."
