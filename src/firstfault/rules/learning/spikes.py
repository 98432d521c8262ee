"""A loss that jumps and stays finite."""

from __future__ import annotations

from firstfault.findings import Finding, Severity
from firstfault.observations.learning import BadBatch, Restart, Spike
from firstfault.rules import words
from firstfault.rules.learning.stuck import places_of
from firstfault.rules.words import count, number, sentences, warning


def judge_batch(seen: BadBatch) -> Finding:
    field = seen.field
    role = "target" if field.is_target else "input"
    name = f"the {role} `{field.name}`" if field.name else f"the {role}"
    sample = words.sample(seen.sample) if seen.sample else f"position {seen.position} of the batch"
    others = f" {seen.count} samples of the batch are like that." if seen.count > 1 else ""
    cause = (
        f"At step {seen.step} the loss spiked from about {number(seen.usual)} to "
        f"{number(seen.loss)}. The batch is to blame: the same weights score "
        f"{number(seen.on_others)} on earlier batches. At {sample}, {name} is "
        f"{number(seen.value)}{words.at_element(seen.element)}, an outlier: its usual range is "
        f"{number(seen.low)} to {number(seen.high)}.{others}"
    )
    return warning(
        "learning/bad-batch",
        f"a sample whose {role} is {number(seen.value)} makes the loss spike",
        sentences(cause, None if seen.is_dropped else aftermath(seen)),
        "Correct or filter out such samples where the data is read; the value may stand for a "
        "missing one, or be in another unit. With another sample in that place, the "
        f"step's loss is {number(seen.without)}.",
        *places_of(field),
        step=seen.step,
        verified=True,
        evidence={
            "loss": seen.loss,
            "usual_loss": seen.usual,
            "value": seen.value,
            "sample": seen.sample.index if seen.sample else None,
            "recovered_in": seen.recovered_in,
        },
    )


def judge_restart(seen: Restart) -> Finding:
    was = f", where it had been {number(seen.earlier_rate)}" if seen.earlier_rate else ""
    rate = f"a learning rate of {number(seen.rate)}{was}"
    restore = f"restore it with `{seen.dialect.load_state}`"
    if seen.is_new:
        source = "restored from a checkpoint" if seen.loaded_at else "kept"
        schedule = " and its schedule at the start" if seen.scheduled_at else ""
        why = (
            f"The weights were {source}, but a new optimizer ({seen.optimizer}) took over with "
            f"no state{schedule}, at {rate}."
        )
        title = "the loss jumps as training resumes with a fresh optimizer"
        both = "the optimizer's and the scheduler's" if seen.scheduled_at else "the optimizer's"
        fix = (
            f"Save {both} `state_dict()` with the weights, and {restore}."
            if seen.loaded_at
            else "Keep the optimizer and its schedule, or start the new one at a lower rate."
        )
    else:
        why = f"The schedule restarted: the optimizer went on at {rate}."
        title = "the loss jumps as the learning-rate schedule restarts"
        fix = (
            f"Save `scheduler.state_dict()` with the weights, and {restore}."
            if seen.loaded_at
            else "Keep one schedule for the whole run, so that the rate is not reset."
        )
    cause = (
        f"After step {seen.step} the loss jumped from {number(seen.usual)} to {number(seen.peak)}. "
        f"The state is to blame: the same batches score {number(seen.before)} with the earlier "
        f"weights, and {number(seen.after)} with the later ones. {why}"
    )
    calm = None
    if seen.calm is not None:
        calm = f"A copy at a rate of {number(seen.calm_rate)} stayed at {number(seen.calm)}."
    made = [
        (seen.created_at, "the optimizer starts afresh here" if seen.is_new else "the optimizer"),
        (seen.scheduled_at, "the schedule starts again here"),
    ]
    return warning(
        "learning/restart",
        title,
        sentences(cause, calm, aftermath(seen)),
        fix,
        (seen.loaded_at, "the weights are restored here"),
        *(made if seen.is_new else reversed(made)),
        step=seen.step,
        severity=Severity.WARNING if seen.is_harmful else Severity.NOTE,
        evidence={"loss": seen.peak, "usual_loss": seen.usual, "recovered_in": seen.recovered_in},
    )


def aftermath(seen: BadBatch | Restart | Spike) -> str | None:
    if seen.recovered_in is not None:
        return f"The run recovered within {count(seen.recovered_in, 'update')}."
    if not seen.since:
        return None
    return (
        f"The run had not recovered {count(seen.since, 'update')} later: the loss was about "
        f"{number(seen.level)}."
    )
