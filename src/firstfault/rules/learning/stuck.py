"""Why a model scores no better than a constant would."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from firstfault.findings import Finding, Location, Severity
from firstfault.observations.learning import (
    BadRate,
    BadStart,
    Field,
    RawInputs,
    Reordering,
    SortedBatches,
    Stuck,
    Trial,
    Unreachable,
    UnrelatedLabels,
    ZeroStart,
)
from firstfault.rules import words
from firstfault.rules.words import count, number, percent, sentences, warning

Place = tuple[Location | None, str]
_HANDS_ON = re.compile(r"[\w.]+(\[[^=]*\])?|\w+\(.*")  # A variable, a part of one, or a plain call.
_ONE_ANSWER = 0.9
_NO_BETTER = 0.95  # Of a constant's loss. So much is within the noise of 32 batches.
_DECISIVE = 0.5  # Of the run's loss.
_SCHEDULED = 3.0  # A rate so far from the given one is the schedule's doing.


def judge_rate(seen: BadRate) -> Finding:
    stuck, is_high = seen.stuck, seen.better < seen.rate
    is_scheduled = not 1 / _SCHEDULED < seen.rate / seen.given < _SCHEDULED
    effect = f"{seen.optimizer} ran at a learning rate of {number(seen.rate)}"
    if is_scheduled:
        effect += f": the {number(seen.given)} it was given, times the schedule's factor"
    moved = None if is_high else f"The weights have moved by {percent(seen.moved)} of their size."
    if is_scheduled:
        fix = (
            f"Change the schedule so that the rate comes to about {number(seen.better)}. Its "
            "function must return a factor of the optimizer's rate, not a rate."
        )
    else:
        name = next((link.name for link in reversed(seen.trail) if link.name), "lr")
        fix = f"{'Lower' if is_high else 'Raise'} the learning rate: `{name}` = {seen.better:.2g}."
    schedule: list[Place] = [(seen.scheduled_at, "the schedule is made here")]
    places = [
        *(schedule if is_scheduled else []),
        (seen.factor_at if is_scheduled else None, "its factor is computed here"),
        *((link.location, "the rate is set here") for link in seen.trail[-1:]),
        (stuck.created_at, "the optimizer is made here"),
        *schedule,
    ]
    return _proved(
        "learning/rate",
        f"the learning rate of {number(seen.rate)} is too {'high' if is_high else 'low'} to learn",
        sentences(_symptom(stuck), f"{effect}.", _idle(stuck) if is_high else moved),
        f"{fix} {_verified(seen.trial, f'at {number(seen.better)}')}",
        stuck,
        seen.trial,
        places,
        rate=seen.rate,
        better_rate=seen.better,
    )


def judge_inputs(seen: RawInputs) -> Finding:
    name = seen.field.name or "inputs"
    subject = f"The input `{seen.field.name}`" if seen.field.name else "The input"
    subject += "" if seen.column is None else f", in column {seen.column},"
    cause = (
        f"{subject} runs from {number(seen.low)} to {number(seen.high)}, and reaches "
        f"{f'`{seen.module}`' if seen.module else 'the first layer'} unscaled."
    )
    fix = (
        "Normalise the inputs with the training set's mean and standard deviation:\n"
        f"    {name} = ({name} - mean) / std\n"
    )
    return _proved(
        "learning/input-scale",
        "the scale of the inputs keeps the model from learning",
        sentences(_symptom(seen.stuck), cause, _idle(seen.stuck)),
        fix + _verified(seen.trial, "with standardised inputs"),
        seen.stuck,
        seen.trial,
        places_of(seen.field),
        low=seen.low,
        high=seen.high,
    )


def judge_start(seen: BadStart) -> Finding:
    start = f"a mean of {number(seen.mean)} and a standard deviation of {number(seen.spread)}"
    start = start if seen.spread else f"the constant {number(seen.mean)}"
    cause = (
        f"`{seen.names[0]}` is initialised with {start}; PyTorch's own start for it has a mean of "
        f"0 and a standard deviation of {number(seen.usual_spread)}."
    )
    return _proved(
        "learning/dead-units",
        f"the initial values of {words.some(seen.names)} keep the model from learning",
        sentences(_symptom(seen.stuck), cause, _idle(seen.stuck)),
        f"Leave {words.listed(seen.names)} at PyTorch's default initialisation. "
        + _verified(seen.trial, "with that start"),
        seen.stuck,
        seen.trial,
        [(seen.written.location if seen.written else None, "initialised here")],
    )


def judge_zero_start(seen: ZeroStart) -> Finding:
    names, are = words.listed(seen.names), "are" if len(seen.names) > 1 else "is"
    return warning(
        "learning/zero-start",
        f"{words.some(seen.names)} {are} initialised to zero and can never move",
        f"After {count(seen.step, 'update')}, {names} {are} still all zero, with a gradient of "
        "exactly 0. On the trace it stays 0 whatever the other weights are: each of these gets "
        "its gradient only through another zero.",
        "Start them at small random values, as with `nn.init.normal_(weight, std=0.05)`. "
        f"On the trace, their gradient then has a norm of {number(seen.gradient)}.",
        *((maker.location, "set to zero here") for maker in seen.written[:2]),
        (seen.used_at, "used here"),
        step=seen.step,
        verified=True,
        evidence={"parameters": list(seen.names)},
    )


def judge_range(seen: Unreachable) -> Finding:
    op, (low, high) = seen.last.op, seen.bounds
    limit = f"between {number(low)} and {number(high)}"
    if math.isinf(high - low):
        limit = f"above {number(low)}" if math.isinf(high) else f"below {number(high)}"
    is_loss = "cross_entropy" in op
    if seen.targets:
        why = (
            f"but the targets range from {number(seen.targets[0])} to {number(seen.targets[1])}, "
            f"and {percent(seen.outside)} of them are outside that range."
        )
    else:
        why = "so the logits cannot set one class far above the others."
    if is_loss:
        cost = "For those the loss has no minimum, and pushes the prediction on for ever."
        fix = "Give the targets as 0 and 1, or as probabilities."
    else:
        cost = f"The loss is {number(seen.figure)}, and cannot fall below {number(seen.floor)}."
        fix = f"Remove the final `{op}`" + (
            ", or scale the targets into its range." if seen.targets else "."
        )
        fix += (
            ""
            if seen.without is None
            else (f" A copy that was trained without it reached {number(seen.without)}.")
        )
    targets = places_of(seen.field) if seen.field else []
    own: list[Place] = [
        (seen.built_at, "this bounds the output"),
        (seen.last.location, "this bounds the output"),
    ]
    return warning(
        "learning/output-range",
        f"the output cannot reach its targets through `{op}`",
        f"`{op}` bounds the prediction to values {limit}, {why} {cost}",
        fix,
        *([*targets[:2], *own] if is_loss else [*own, *targets[:2]]),
        (seen.loss_at, "the loss is taken here"),
        op=op,
        step=seen.step,
        verified=None if seen.without is None else True,
        evidence={"floor": seen.floor, "loss": seen.figure, "outside": seen.outside},
    )


def judge_labels(seen: UnrelatedLabels) -> Finding:
    stuck, (repeats, changed) = seen.stuck, seen.repeats
    symptom, whose = _symptom(stuck), "Its predictions"
    if seen.is_of_a_copy:
        symptom = (
            f"After {count(stuck.step, 'update')} the loss is {number(stuck.figure)}, and a "
            f"constant answer would score {number(stuck.chance)}."
        )
        whose = "A copy was trained on some of the samples. On the others, its predictions"
    measured = (
        f"{whose} score {number(seen.figure)} against their own labels and "
        f"{number(seen.crossed)} against those of other samples, so it has found no relation."
    )
    again = f"Of {count(repeats, 'input')} that came twice, {changed} had another label."
    places: list[Place]
    if seen.parting.loaders:
        why = "Inputs and labels come from two loaders, which shuffle independently."
        fix = "Put inputs and labels in one data set, and shuffle that with one loader."
        places = [
            (location, "this loader has an order of its own") for location in seen.parting.loaders
        ]
    else:
        why, fix, places = told_apart(seen.parting.reorderings)
    return warning(
        "learning/unrelated-labels",
        "the labels do not belong to their inputs",
        sentences(symptom, measured, again if changed else None, why),
        fix,
        *places,
        (stuck.loss_at, "the loss is taken here"),
        step=stuck.step,
        evidence={"loss": stuck.figure, "chance": stuck.chance, "crossed": seen.crossed},
    )


def told_apart(reorderings: Sequence[Reordering]) -> tuple[str, str, list[Place]]:
    """What parts the labels from the inputs, its fix, and its lines."""

    def shown(name: str) -> str:
        return f"`{name}`" if name.isidentifier() else name

    first, *others = reorderings
    how = f"{shown(first.partner)} {'is' if first.partner.isidentifier() else 'are'} not reordered"
    how = (
        f"`{others[0].link.text}` gives {shown(first.partner)} another"
        if others
        else f"{how} with it"
    )
    why = f"In the source, `{first.link.text}` gives {shown(first.name)} one order, and {how}."
    fix = "Shuffle or sort with one permutation, and index both inputs and labels with it."
    if not first.is_random:
        fix = "Do not match them by position: look up each input and its label by the same name."
    places: list[Place] = [
        (r.link.location, f"reorders {shown(r.name)} alone") for r in reorderings
    ]
    return sentences(why, first.sign or None), fix, places


def judge_order(seen: SortedBatches) -> Finding:
    fix = (
        "Pass `shuffle=True` to the loader."
        if seen.loader_at
        else ("Shuffle the samples, inputs and labels together, before each epoch.")
    )
    return warning(
        "learning/batch-order",
        "each batch holds one class, as the data is sorted by label and not shuffled",
        f"Of {seen.batches} batches that were looked at, "
        f"{seen.pure} held a single class in all {seen.size} samples. Over the {seen.classes} "
        f"classes together, the model has a loss of {number(seen.figure)} and an accuracy of "
        f"{percent(seen.accuracy)}.",
        f"{fix} A copy that got the same samples in mixed batches for "
        f"{count(seen.trial.updates, 'update')} reached {number(seen.trial.changed)} and "
        f"{percent(seen.mixed_accuracy)}.",
        (seen.loader_at or seen.loop_at, "this keeps the order of the data"),
        *((link.location, "the labels come from here") for link in seen.field.trail),
        (seen.field.used_at, "the loss is taken here"),
        step=seen.step,
        verified=True,
        evidence={"loss": seen.figure, "mixed_loss": seen.trial.changed},
    )


def places_of(field: Field) -> list[Place]:
    """Lines that compute something come before those that only hand it on."""
    role = f"the {'targets' if field.is_target else 'inputs'} come from here"
    computing = [link for link in field.trail if not _HANDS_ON.fullmatch(link.text)]
    ordered = dict.fromkeys([*computing[:2], *field.trail[:1], *computing, *field.trail])
    return [*((link.location, role) for link in [*ordered][:3]), (field.used_at, "used here")]


def _has_begun(stuck: Stuck) -> bool:
    return stuck.figure < _NO_BETTER * stuck.chance


def _symptom(stuck: Stuck) -> str:
    text = (
        f"After {count(stuck.step, 'update')} the model is "
        f"{'little' if _has_begun(stuck) else 'no'} better than chance: its loss is "
        f"{number(stuck.figure)}, and a constant answer would score {number(stuck.chance)}."
    )
    if (stuck.same_answer or 0) >= _ONE_ANSWER:
        text += f" It predicts one class for {percent(stuck.same_answer or 0)} of the samples."
    return text


def _idle(stuck: Stuck) -> str | None:
    if (idle := stuck.idle) is None:
        return None
    state = "saturated" if idle.op in ("sigmoid", "tanh") else "dead"
    text = f"{percent(idle.share)} of the `{idle.op}` units"
    text += f"{f' after `{idle.module}`' if idle.module else ''} are {state}"
    if idle.update is not None:
        return f"{text}; most of them went so by update {idle.update}."
    return f"{text}; {percent(idle.first_share)} were at the start."


def _verified(trial: Trial, change: str) -> str:
    return (
        f"A copy that was trained {change} for {count(trial.updates, 'update')} reached "
        f"a loss of {number(trial.changed)}. Unchanged, it got "
        f"{number(trial.control)}."
    )


def _proved(
    rule: str,
    title: str,
    cause: str,
    fix: str,
    stuck: Stuck,
    trial: Trial,
    places: list[Place],
    **evidence: Any,
) -> Finding:
    evidence |= {"loss": stuck.figure, "chance": stuck.chance, "copy": trial._asdict()}
    # A model that learns slowly, and would only be somewhat faster, is a matter of tuning.
    is_slow = _has_begun(stuck) and trial.changed > _DECISIVE * stuck.figure
    return warning(
        rule,
        title.replace(" to learn", " to learn fast") if _has_begun(stuck) else title,
        cause,
        fix,
        *places,
        (stuck.loss_at, "the loss is taken here"),
        severity=Severity.NOTE if is_slow else Severity.WARNING,
        module=stuck.idle.module if stuck.idle else None,
        step=stuck.step,
        verified=True,
        evidence=evidence,
    )
