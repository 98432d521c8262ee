"""Judge the trials of fixes, choose one, and make it the finding's fix."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from firstfault.findings import Attempt, Edit, Finding, Fix
from firstfault.observations.candidates import Plan, Result, Trial
from firstfault.rules import words
from firstfault.rules.words import number, percent

# A finite gradient can ruin the weights too. These are ratios to the usual norm.
_TAME = 100.0
_RUINOUS = 1e4
_RUINOUS_SIZE = 1e15  # Whatever is usual: its square is near the end of float32.
_LEAST_PROGRESS = 1e-3  # Of the loss: well above the rounding of float32.
_NEGLIGIBLE_CHANGE = 1e-6  # About the rounding of float32.
_LARGEST_CHANGE = 0.5  # Beyond half, it is more another model than a fix.


def cures(trial: Trial) -> bool:
    return _shortfall(trial) is None


def is_enough(trial: Trial, weaker: Trial | None) -> bool:
    """Whether a stronger form of this fix would gain nothing."""
    if not trial.result.is_clean:
        return False
    if weaker and _figures(weaker.result) == _figures(trial.result) and cures(weaker):
        return True
    return (cures(trial) and _is_tame(trial)) or changes_too_much(trial)


def changes_too_much(trial: Trial) -> bool:
    return (trial.change or 0) > _LARGEST_CHANGE


def best(trials: Sequence[Trial]) -> Trial | None:
    """One that can be pasted and leaves a usual gradient; then the one that changes least."""

    def rank(trial: Trial) -> tuple[bool, bool, float]:
        change = trial.change or 0.0
        return not trial.edits, not _is_tame(trial), change * (change > _NEGLIGIBLE_CHANGE)

    return min(filter(cures, trials), key=rank, default=None)


def with_trials(finding: Finding, plan: Plan, trials: Sequence[Trial]) -> Finding:
    if not trials or finding.fix is None:
        return finding
    advice = finding.fix.text
    chosen = best(trials)
    tried = tuple(Attempt(t.summary, cures(t), _shortfall(t) or _success(t)) for t in trials)
    if chosen is None:
        text = words.continued(advice, "Not tested. The remedies that were tried did not cure it.")
        return replace(finding, fix=Fix(text, False, tried=tried))
    near = finding.location.file if finding.location else None
    text = f"{chosen.summary[0].upper()}{chosen.summary[1:]}."
    for edit in chosen.edits:
        text = words.continued(text, _instruction(edit, near))
    text = words.continued(text, _proof(chosen, finding.step))
    if plan.keeps_advice or not chosen.edits:
        text += f"\nNot tested: {advice}"
    return replace(finding, fix=Fix(text, True, chosen.edits, tried))


def with_edits(finding: Finding, edits: tuple[Edit, ...]) -> Finding:
    """Lines that carry out the finding's advice, and were not tried."""
    if finding.fix is None:
        return finding
    text = finding.fix.text
    near = finding.location.file if finding.location else None
    for edit in edits:
        text = words.continued(text, _instruction(edit, near))
    return replace(finding, fix=Fix(text, None, edits))


def _is_tame(trial: Trial) -> bool:
    pairs = (trial.result.gradient_norm, trial.usual_norm), (trial.result.loss, trial.usual_loss)
    return all(abs(now or 0) <= (_TAME * usual if usual else _RUINOUS_SIZE) for now, usual in pairs)


def _shortfall(trial: Trial) -> str | None:
    result = trial.result
    usual = trial.usual_norm
    if result.error:
        return f"raises {result.error}"
    if result.spoiled:
        late = f" after {words.count(result.updates, 'update')}" if result.updates else ""
        verb = "are" if result.spoiled == "weights" else "is"
        return f"the {result.spoiled} {verb} not finite{late}"
    if (result.gradient_norm or 0) > (_RUINOUS * usual if usual else _RUINOUS_SIZE):
        against = f"; {number(usual)} is usual" if usual else ""
        return f"the gradient norm is {number(result.gradient_norm)}{against}"
    if result.gradient_norm == 0 and not usual:
        return "no gradient is left to learn from"
    if abs(result.loss or 0) > _RUINOUS_SIZE:
        return f"the loss is {number(result.loss)}"
    first = result.first_loss
    if first is not None and (result.loss or 0) > first - _LEAST_PROGRESS * abs(first):
        return _course(result)
    if changes_too_much(trial):
        return f"healthy values change by {percent(trial.change or 0)}"
    return None


def _success(trial: Trial) -> str:
    if trial.result.first_loss is not None:
        return _course(trial.result)
    parts = [
        _figures(trial.result) or "no fault",
        f"healthy values change by {percent(trial.change)}" if trial.change else None,
    ]
    return "; ".join(filter(None, parts))


def _course(result: Result) -> str:
    return (
        f"the loss goes from {number(result.first_loss)} to {number(result.loss)} in "
        f"{words.count(result.updates or 0, 'update')}"
    )


def _figures(result: Result) -> str:
    figures = {"loss": result.loss, "gradient norm": result.gradient_norm}
    return ", ".join(f"{name} {number(n)}" for name, n in figures.items() if n is not None)


def _proof(trial: Trial, step: int | None) -> str:
    if trial.from_step is not None:
        return (
            f"Verified on this batch, from the weights of step {trial.from_step}: "
            f"{_course(trial.result)}. Without the change, the fault comes back."
        )
    figures = _figures(trial.result)
    outcome = f"has {figures.replace(', ', ' and ')}" if figures else "gets past the fault"
    proof = f"Verified: step {step}, replayed with this change, {outcome}."
    if trial.change is None:
        return proof
    effect = f"change by {percent(trial.change)}" if trial.change else "stay the same"
    return f"{proof} The loss and gradients of an earlier batch {effect}."


def _instruction(edit: Edit, near: str | None) -> str:
    file = "" if edit.file == near else f" of {edit.file}"
    span = f"line {edit.line}"
    if edit.last_line > edit.line and edit.action == "replace":
        span = f"lines {edit.line} to {edit.last_line}"
    order = {
        "replace": f"Replace {span}{file} with:",
        "before": f"Before {span}{file}, add:",
        "after": f"After line {edit.last_line}{file}, add:",
    }[edit.action]
    code = textwrap.dedent("\n".join(edit.lines))
    return f"{order}\n{textwrap.indent(code, '    ')}"
