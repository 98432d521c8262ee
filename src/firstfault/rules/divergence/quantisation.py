"""A layer that loses more than its quantisation scheme should."""

from __future__ import annotations

from firstfault.observations.divergence import Fault, Measured, Proof, Remedy
from firstfault.observations.quantisation import Cause, Loss, Scheme
from firstfault.rules import words
from firstfault.rules.divergence.phrases import MOST_LISTED, amount, named, sentences
from firstfault.rules.words import number, percent


def scheme_of(scheme: Scheme) -> str:
    kind = scheme.weight_type or f"int{scheme.weight_bits or 0:g}"
    parts = [f"{kind} weights"] if scheme.weight_bits else []
    if scheme.activation_bits:
        parts.append(f"{'calibrated' if scheme.is_static else 'rounded'} activations")
    return words.with_and(parts)


def explanation(blamed: Measured, loss: Loss) -> tuple[str, str]:
    who, own = named(blamed.operation), blamed.own
    assert own
    channel = f", and its median channel by {percent(loss.error)}" * (loss.error > 2 * own.error)
    measured = (
        f"On the reference's input its result {amount(own)}{channel}. With "
        f"{scheme_of(loss.scheme)}, rounding makes about {percent(blamed.floor)}."
    )
    summary, cause = _cause(loss)
    return f"quantising {who} costs the accuracy{summary}", sentences(measured, cause)


def _cause(loss: Loss) -> tuple[str, str | None]:
    tensor = loss.tensor
    if loss.cause in (Cause.SHARED_SCALE, Cause.OUTLIER):
        is_shared = loss.cause is Cause.SHARED_SCALE
        kind = "" if tensor != "weight" else "output " if is_shared else "input "
        first = f"{kind}channel {loss.channels[0]} of its {tensor}"
        others = [*map(str, loss.channels[1:MOST_LISTED])]
        others += [f"{more} more"] if (more := len(loss.channels[MOST_LISTED:])) else []
        bits = loss.scheme.weight_bits if tensor == "weight" else loss.scheme.activation_bits
        steps = max(1, round(2 ** (bits or 8) * loss.usual / loss.peak))
        verb = "sets the scale for all" if is_shared else "is an outlier"
        return f": {first} {verb}", sentences(
            f"{first.capitalize()} reaches {number(loss.peak)}, and the median channel "
            f"{number(loss.usual)}.",
            others and f"Also large: {words.with_and(others)}.",
            f"On one scale with it, the median channel gets about {words.count(steps, 'level')}.",
        )
    if loss.cause in (Cause.CLIPPED, Cause.WIDE_RANGE):
        limits, span = (" to ".join(map(number, pair)) for pair in (loss.limits, loss.span))
        state = "is clipped" if loss.cause is Cause.CLIPPED else "has too wide a range"
        return (
            f": its {tensor} {state}",
            f"The {tensor} was calibrated for {limits}. In the reference it spans {span}.",
        )
    if loss.cause is Cause.WRONG_WEIGHT:
        return ": its weight is no rounding of the reference's", (
            f"Read back as floats, the weight has {number(loss.peak)} for {number(loss.usual)}, "
            "which is several steps away."
        )
    if loss.cause is Cause.UNEXPLAINED:
        return "", "No outlier was found that explains it."
    return "", "The layer is sound; the tolerance asks for more than its scheme gives."


def advice(fault: Fault, proof: Proof) -> str:
    names = [s.module or s.node or s.name for s in proof.suspects]
    layers = words.listed(names, MOST_LISTED)
    if proof.remedy == Remedy.PER_CHANNEL:
        text = f"Give each output channel of {layers} a scale of its own."
    elif proof.remedy == Remedy.CALIBRATED:
        text = "Calibrate on data like this input, prepared in the same way."
    elif fault.loss and fault.loss.cause is Cause.WRONG_WEIGHT:
        text = f"Quantise {layers} again: its scale, zero point or layout does not fit its values."
    else:
        text = f"Leave {layers} out of the quantisation."
    return "\n".join([text, *(f"    {line}" for line in proof.code)])
