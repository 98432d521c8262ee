"""A label that the model can read from its input."""

from __future__ import annotations

import math

from firstfault.findings import Finding
from firstfault.observations.leak import Probe, VisibleFeature, VisibleTokens
from firstfault.rules import words
from firstfault.rules.words import number

_RULE = "leak/label-in-input"
_MOSTLY = 0.7  # Of the changed tokens: 6 of 8, as rounding may hide a small effect.
_NEARLY_ALL = 0.95  # Leaves room for the labels at the end of each sequence.
_TELLING_RATIO = 3  # A choice: more than two batches' losses differ by chance.
_LOW_LOSS = 0.5  # Below ln 2, the loss of a guess between two tokens.


def is_learnt(probe: Probe) -> bool:
    """Whether the model already lives off the leak, so that figures show its size."""
    if probe.honest_loss is not None and probe.loss is not None:
        return probe.honest_loss > _TELLING_RATIO * probe.loss
    return probe.follows >= probe.tried / 2 and (probe.loss or 0) < _LOW_LOSS


def judge_tokens(seen: VisibleTokens) -> Finding | None:
    """None for a causal model, an autoencoder and a copy task."""
    probe = seen.probe
    if probe.depends < _MOSTLY * probe.tried or not probe.depends:
        return None
    tokens = f"`{seen.argument}`" if seen.argument else "the input"
    share = f"{seen.matching} of {seen.scored} scored labels equal the token of {tokens}"
    is_causal = probe.sees_earlier and not probe.sees_later
    is_masked_task = seen.selective or seen.masked_model
    if seen.offset:
        if probe.bottleneck or seen.matching < _NEARLY_ALL * seen.scored:
            return None
        title = f"`{seen.model}` sees the future: each label is visible at the next position"
        facts = f"{share} at the next position, and the model can read that later token."
        fix = (
            "Give every attention layer a causal mask, and check its direction. Recurrent layers "
            "must not be bidirectional, and convolutions must pad on the left only."
        )
    elif is_causal and seen.matching == seen.scored and not seen.masked_model:
        title = "the labels are not shifted, so each one is visible in the input"
        facts = (
            f"{share} at the same position, and the model is causal: it is asked to copy the "
            "token that it has just been given."
        )
        fix = (
            "Predict the next token: give it `tokens[:, :-1]`, with `tokens[:, 1:]` as the labels."
        )
    elif is_masked_task:
        title = "the labels are visible in the input: the scored tokens are not masked"
        facts = f"{share} at the same position, so the masked language model only has to copy them."
        fix = (
            "Replace the scored tokens in the input with the mask token, and set all other labels "
            "to -100, as `DataCollatorForLanguageModeling` does."
        )
    else:
        return None
    when = "" if seen.probed_at is None else f"At step {seen.probed_at}, "
    experiment = (
        f"{when}{'c' if when else 'C'}hanging such a token changed the prediction for its label "
        f"in {probe.depends} of {probe.tried} tries"
    )
    experiment += (
        f", and in {probe.follows} the prediction became the new token."
        if probe.follows >= probe.tried / 2
        else "."
    )
    figures = None
    if probe.loss is not None and (is_learnt(probe) or not seen.training):
        honest = (
            "" if probe.honest_loss is None else f"; {_perplexity(probe.honest_loss)} once masked"
        )
        figures = f"On this batch the perplexity is {_perplexity(probe.loss)}{honest}."
    return words.warning(
        _RULE,
        title,
        words.sentences(facts, experiment, figures),
        fix,
        (seen.called_at, "this input holds the labels"),
        (seen.mixed_at if seen.offset else None, "positions are first mixed here"),
        (seen.scored_at, "they are scored here"),
        module=seen.model,
        step=seen.step,
        reproduced=True,
        evidence=_evidence(probe)
        | {"offset": seen.offset, "matching": seen.matching, "scored": seen.scored},
    )


def judge_feature(seen: VisibleFeature) -> Finding | None:
    probe = seen.probe
    if not probe.depends or probe.bottleneck:
        return None
    column = (
        f"column {seen.element[0]}" if len(seen.element) == 1 else f"element {list(seen.element)}"
    )
    kind = "equals the target" if seen.identical else "is the target, rescaled"
    when = "" if seen.probed_at is None else f" at step {seen.probed_at}"
    experiment = (
        f"Swapping that feature between samples{when} changed {probe.depends} of {probe.tried} "
        "predictions"
    )
    experiment += (
        f", and the loss from {number(probe.loss)} to {number(probe.honest_loss)}."
        if is_learnt(probe) and probe.loss is not None
        else "."
    )
    title, fix = (
        f"the label leaks into the features: input {column} {kind}",
        "Leave the target out of the features; for a window, end it before the first step that is "
        "predicted.",
    )
    facts = (
        f"In all {seen.rows} samples examined, {column} of the {seen.features} input features "
        f"{kind}."
    )
    if seen.shift:
        title = f"`{seen.model}` sees the future: each target is visible later in the input"
        facts = (
            f"In all {seen.rows} samples examined, the target is the input series, shifted, and "
            "the model can read its later positions."
        )
        fix = (
            "Make the model causal: a causal mask, no bidirectional layer, and padding on the "
            "left only."
        )
    return words.warning(
        _RULE,
        title,
        f"{facts} {experiment}",
        fix,
        (seen.called_at, "this input holds the target"),
        (seen.scored_at, "it is scored here"),
        module=seen.model,
        step=seen.step,
        reproduced=True,
        evidence=_evidence(probe) | {"element": list(seen.element)},
    )


def _perplexity(loss: float) -> str:
    return number(math.exp(min(loss, 700)))


def _evidence(probe: Probe) -> dict[str, object]:
    fields = ("tried", "depends", "follows", "loss", "honest_loss")
    return {name: getattr(probe, name) for name in fields}
