"""--on-fault, apart from the tensors: what to diagnose, when to give up, and what to say."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from firstfault.findings import Finding, Fix, Severity
from firstfault.watched import sites
from firstfault.watched.audit_schedule import is_sampled
from firstfault.watched.history import History
from firstfault.watched.process import Process
from firstfault.watched.ruins import Probes, Ruins
from firstfault.watched.sweeps import Sweep
from firstfault.watched.verdicts import Verdicts

__tracebackhide__ = True  # For pytest.

# So many faults within so many updates of one optimizer end the interventions.
_TOO_MANY = ((5, 5), (20, 100))
# So many faults at one line are each diagnosed; then the 8th, the 16th and so on.
_FREE_DIAGNOSES = 4
_FREE_INTERVENTIONS = 20
# A loss that is not finite in so many updates from the start, or in a row, is no odd batch.
_BAD_FROM_THE_START, _BAD_IN_A_ROW = 8, 100
_MOST_SAVES = 3  # Each is a whole model, and a sweep may have hundreds of bad trials.
# These may only repeat what a ruined model has computed.
_OF_OUTSIDE = ("nonfinite/input", "nonfinite/parameter", "nonfinite/buffer", "nonfinite/unlocated")
OUT_OF_STEP = "The other ranks may not have seen this fault, so the update was not dropped."
_WENT_ON = "and the program went on."


class FaultPolicy:
    """`place` is where the update is made, as in " at line 5"."""

    def __init__(self, process: Process, verdicts: Callable[[], Verdicts], probes: Probes) -> None:
        self._process = process
        self._verdicts = verdicts  # A forked child has its own.
        self.choice = process.settings.on_fault
        self.intervenes = self.choice in ("skip", "repair")
        self._faults = 0
        self._first: dict[str, Finding] = {}
        self._counted: History | None = None  # The last whose fault was not diagnosed.
        self._bad_losses: dict[str, tuple[History, int, int]] = {}  # First and last step.
        self.sweep = Sweep(process)
        self.ruins = Ruins(process, verdicts, probes)

    @property
    def has_ruin(self) -> bool:
        """Whether some weights of the present trial are ruined."""
        self.ruins.refresh(self.sweep.trial)
        return self.ruins.in_trial(self.sweep.trial)

    def trial_of(self, history: History) -> int | None:
        """A fault that ends a training gets a finding for each; one that is skipped does not."""
        return None if self.intervenes else history.trial

    def on_bad_loss(self, history: History, step: int, finding_id: str) -> None:
        """Of an update whose gradients were finite. Its finding is held, and may stay a note."""
        owner, first, last = self._bad_losses.get(finding_id, (None, step, step))
        first = first if owner is history and step - last <= 1 else step
        self._bad_losses[finding_id] = (history, first, step)
        if step - first + 1 >= (_BAD_IN_A_ROW if first else _BAD_FROM_THE_START):
            self._convict_loss(finding_id, first, step)

    def finish(self) -> None:
        for finding_id, (history, first, last) in self._bad_losses.items():
            if first == 0 < last == history.step - 1:
                self._convict_loss(finding_id, first, last)
        self.ruins.finish()

    def _convict_loss(self, finding_id: str, first: int, last: int) -> None:
        aftermath = (
            f"The loss was not finite at any step from {first} to {last}. The gradients were, so "
            "no weight was harmed, and the program went on."
        )
        self._verdicts().escalate(finding_id, aftermath)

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

    def wants_diagnosis(self, history: History, *, ending: bool) -> bool:
        if self.intervenes:
            self._faults += 1
            is_due = is_sampled(self._faults, _FREE_INTERVENTIONS)
            return is_due or ending or self.choice == "repair"
        # Not the update's line alone: a helper may train many models that have nothing in common.
        frames = filter(sites.is_users, sites.frames_from(sys._getframe()))
        lines = sorted({(frame.f_code.co_filename, frame.f_lineno) for frame in frames})
        return is_sampled(self.sweep.tally(f"faults/{lines}"), _FREE_DIAGNOSES)

    def to_report(self, finding: Finding | None, history: History) -> Finding | None:
        if finding is None:
            return None
        if finding.reproduced is False and history.step - 1 in history.faults and self._first:
            return None  # Most likely the last one's NaN, carried on in a hidden state.
        # In one explosion, which operation overflows first is chance.
        cause = (finding.rule, finding.location, finding.module, finding.title)
        same = (f for f in self._first.values() if (f.rule, f.location, f.module, f.title) == cause)
        return next(same, finding)

    def let_ruin(
        self,
        history: History,
        finding: Finding | None,
        place: str,
        save: Callable[[], str | None] | None,
    ) -> None:
        """Let a bad update go ahead. `save` is None where the clean state is gone."""
        if finding and finding.rule in _OF_OUTSIDE and self.ruins.in_trial(history.trial):
            self.ruins.add(history, None)
            return
        ways = "`--on-fault stop`, `skip` or `repair`"
        if self._process.settings.in_process:
            ways = '`on_fault="stop"`, `"skip"` or `"repair"`'
        aftermath = (
            f"The update{place} went ahead, as it would without firstfault.\n"
            f"To keep it from the weights, use {ways}."
        )
        self._verdicts().drop_held()
        saved = self._saved(save)
        if finding:
            finding = replace(finding, trial=history.trial, saved=saved)
            self._verdicts().publish(finding, aftermath)
        else:
            finding = self._count_undiagnosed(history, aftermath)
        self.ruins.add(history, replace(finding, aftermath=aftermath))
        self._process.gap("silent faults in a model whose weights were ruined")

    def _saved(self, save: Callable[[], str | None] | None) -> str | None:
        if save is None:
            return None
        if self.sweep.tally("saves") > _MOST_SAVES:
            return f"Nothing: only a run's first {_MOST_SAVES} faults leave their weights on disk."
        return save()

    def _count_undiagnosed(self, history: History, aftermath: str) -> Finding:
        finding, verdicts = _undiagnosed(history), self._verdicts()
        trial = None if history is self._counted else history.trial
        self._counted = history
        if verdicts.has_published(finding.id):
            verdicts.recurred(finding.id, trial)
        else:
            verdicts.publish(finding, aftermath)
        return finding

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
        history: History,
        step: int,
        finding: Finding | None,
        aftermath: str,
        reason: str,
        save: Callable[[], str | None] | None,
    ) -> NoReturn:
        """`save` is None where the clean state is gone."""
        verdicts, saved = self._verdicts(), self._saved(save)
        if finding and finding.id in self._first:
            verdicts.recurred(finding.id)
        finding = finding or next(reversed(self._first.values()), None)
        if finding is None:
            self._count_undiagnosed(history, aftermath)
            verdicts.stop(None, f"An update met a value that is not finite. {aftermath}")
        is_revised = finding.id in self._first
        finding = self._first.pop(finding.id, finding)
        finding = replace(finding, trial=self.trial_of(history), saved=saved)
        if reason:
            aftermath = f"{reason} At step {step}: s{aftermath[1:]}"
        verdicts.stop(finding, aftermath, revised=is_revised)


def _undiagnosed(history: History) -> Finding:
    return Finding(
        rule="nonfinite/unlocated",
        severity=Severity.ERROR,
        title="updates met non-finite values that were not diagnosed",
        cause=(
            f"A diagnosis takes time, so of the faults at one line only the first "
            f"{_FREE_DIAGNOSES} get one, and then the 8th, the 16th and so on. The others are "
            "counted here, and their causes are not known."
        ),
        op="step",
        step=history.step,
        location=sites.location_of(history.updated_at),
        label="the update is made here",
        fix=Fix("Mend the faults that were diagnosed, or run one of these trainings alone."),
        evidence={"trials": [history.trial]},
    )


def stopped(place: str, *, has_moved: bool, is_restored: bool) -> str:
    if not has_moved:
        return f"Stopped before the update{place}; it changed no weight."
    if is_restored:
        return f"Stopped at the update{place}; the weights were put back."
    return f"Stopped after the update{place}; the weights are already spoiled."
