"""What the curves show where no cause was proved. Each of these is a note."""

from __future__ import annotations

from firstfault.findings import Finding, Severity
from firstfault.observations.learning import Divergence, Flat, Spike
from firstfault.rules.learning.spikes import aftermath
from firstfault.rules.words import count, number, sentences, warning

_LOOK = "Look at that step's batch and learning rate; metrics.csv has the curves."


def judge_divergence(seen: Divergence) -> Finding:
    cause = (
        f"The loss began at {number(seen.first)}, was {number(seen.lowest)} at best, and ended at "
        f"about {number(seen.last)}."
    )
    since = None if seen.step is None else f"It has not recovered since step {seen.step}."
    return warning(
        "learning/diverged",
        f"the loss rose from {number(seen.first)} to {number(seen.last)}, and stayed finite",
        sentences(cause, since, _leap(seen.leap), "The cause is not known."),
        _LOOK,
        (seen.update_at, "the update is made here"),
        step=seen.step,
        severity=Severity.NOTE,
    )


def judge_spike(seen: Spike) -> Finding:
    cause = (
        f"From step {seen.step} the loss rose from about {number(seen.usual)} to "
        f"{number(seen.peak)}."
    )
    return warning(
        "learning/spike",
        f"the loss spiked to {number(seen.peak)}"
        + (" after the learning rate leapt" if seen.leap else ", and stayed finite"),
        sentences(cause, _leap(seen.leap), aftermath(seen), "No cause was proved."),
        "Keep one schedule for the whole run, or warm up to the new rate." if seen.leap else _LOOK,
        (seen.update_at, "the update is made here"),
        step=seen.step,
        severity=Severity.NOTE,
        evidence={"loss": seen.peak, "usual_loss": seen.usual, "recovered_in": seen.recovered_in},
    )


def judge_flat(seen: Flat) -> Finding:
    cause = (
        f"After {count(seen.step, 'update')} the loss is about {number(seen.level)}, and a "
        f"constant answer would score about {number(seen.chance)}."
    )
    rate = seen.rate and f"{seen.optimizer} ran at a learning rate of {number(seen.rate)}."
    if seen.growth:
        weights = f"The first updates made the weights {number(seen.growth)} times as large."
        fix = "Try a learning rate 100 times lower."
    else:
        weights = f"The norm of the weights has changed by {number(seen.change)} of its size."
        fix = "Try a learning rate 100 times higher, and see that gradients reach the first layer."
    return warning(
        "learning/flat",
        "the loss stays near chance, and the weights "
        + ("grew at once" if seen.growth else "hardly move"),
        sentences(cause, weights, rate or None, "No cause was proved."),
        fix,
        (seen.created_at, "the optimizer is made here"),
        (seen.update_at, "the update is made here"),
        step=seen.step,
        severity=Severity.NOTE,
        evidence={"loss": seen.level, "chance": seen.chance, "rate": seen.rate},
    )


def _leap(leap: tuple[int, float, float] | None) -> str | None:
    if leap is None:
        return None
    step, before, after = leap
    return f"At step {step} the learning rate went from {number(before)} to {number(after)}."
