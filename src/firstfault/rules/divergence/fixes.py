"""What to change where a candidate parts from its reference, and how that was proved."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from firstfault.findings import Attempt, Fix
from firstfault.observations.divergence import (
    TAKEN,
    Difference,
    Fault,
    Kind,
    Operation,
    Proof,
    Remedy,
)
from firstfault.rules import words
from firstfault.rules.divergence import quantisation, slices
from firstfault.rules.divergence.phrases import MOST_LISTED, all_of, amount, listed
from firstfault.rules.words import percent


def _suspects(suspects: Sequence[Operation]) -> str:
    places: dict[str, list[str]] = {}
    for suspect in suspects:
        where = suspect.module or suspect.node
        if suspect.is_stored:
            places.setdefault("", []).append(suspect.node or "")
        else:
            places.setdefault(suspect.name, []).extend([where] if where else [])
    parts = []
    for name, found in places.items():
        shown = words.listed(list(dict.fromkeys(found)), MOST_LISTED)
        parts.append(shown if not name else f"`{name}` in {shown}" if shown else f"`{name}`")
    return "; ".join(parts)


def fix_of(fault: Fault, before: Difference) -> Fix | None:
    """None where we know the place, and not what to change there."""
    proof, advice = fault.proof, _advice(fault)
    if advice is None:
        return None
    if proof is None or not proof.calls_changed or _is_of_the_place(fault, proof):
        return Fix(advice)
    lines = [words.continued(advice, _outcome("Verified", proof, before))]
    if proof.is_out_of_time:
        lines[0] += " Fewer might do: the search for them ran out of time."
    if proof.code and not fault.loss:
        lines += ["This cures it too:", *(f"    {c}" for c in proof.code)]
    attempt = Attempt(_remedy(proof), proof.cured, _result(proof, before))
    return Fix("\n".join(lines), proof.cured, tried=(attempt,))


def place_proved(fault: Fault, before: Difference) -> str | None:
    """For a rerun that tried no advice."""
    proof = fault.proof
    return _outcome("The place is proved", proof, before) if proof and proof.calls_changed else None


def _is_of_the_place(fault: Fault, proof: Proof) -> bool:
    """To put in the reference's tensors is the advice itself only for the weights that it names."""
    if proof.remedy != TAKEN:
        return False
    if fault.kind is not Kind.WEIGHT or fault.is_transposed:
        return True
    named = set(map(_in_any_layer, (fault.tensor, *fault.other_tensors)))
    return not all(s.is_stored and _in_any_layer(s.node) in named for s in proof.suspects)


def _in_any_layer(name: str | None) -> str:
    return re.sub(r"\d+", "*", name or "", count=1)


def _outcome(success: str, proof: Proof, before: Difference) -> str:
    return (
        f"{success if proof.cured else 'Tried'}: with {_remedy(proof)}, "
        f"{_result(proof, before)}. "
        f"The change took effect in {words.count(proof.calls_changed, 'call')}."
    )


def _remedy(proof: Proof) -> str:
    if proof.remedy == Remedy.POSITION_IDS:
        return "these position ids"
    if proof.remedy == Remedy.ARGUMENT:
        return "this argument"
    if proof.remedy == Remedy.CALIBRATED:
        return "the ranges taken from this input"
    return f"{words.count(len(proof.suspects), 'suspect')} {proof.remedy}"


def _advice(fault: Fault) -> str | None:
    proof = fault.proof
    later = words.count(fault.count - 1, "later layer")
    if fault.kind is Kind.OVERWRITE:
        if proof is None:
            return "Copy the tensor before changing it."
        return "Use the form that does not work in place, or copy the tensor first."
    if fault.loss and proof:
        return quantisation.advice(fault, proof)
    if argument := fault.argument:
        name = argument.operation.name
        if argument.is_in_reference:
            return f"Divide the variance by n - 1: compute it with `{name}`, as the reference does."
        return f"Pass `{argument.name}={argument.value}` to `{name}`."
    if fault.sliced and proof and proof.remedy != TAKEN:  # The change that was run comes first.
        return slices.advice(fault, fault.sliced)
    if fault.missing:
        steps = all_of(fault.missing)
        change = f"Apply {steps} to `{fault.tensor}`" if fault.tensor else f"Add {steps}"
        return f"{change} here{f', and in {later}' * (fault.count > 1)}."
    if fault.kind is Kind.WEIGHT:
        many = f" and its like in {later}" * (fault.count > 1)
        many = f" and {words.listed(fault.other_tensors)}" if fault.other_tensors else many
        if fault.is_transposed:
            return f"Transpose `{fault.tensor}`{many}."
        return f"Copy the reference's values into `{fault.tensor}`{many}."
    if fault.sliced and (advice := slices.advice(fault, fault.sliced)):
        return advice
    if proof is None or not proof.suspects or proof.remedy == TAKEN:
        if fault.kind is Kind.OVERFLOW:
            return "Keep it, and what follows until the values fit again, in float32."
        return _what_differs(fault)
    if not proof.cured:
        return None
    if proof.remedy == "summed in float32":
        return (
            f"Ask for `GGML_PREC_F32` on {_suspects(proof.suspects)}, with "
            "`ggml_mul_mat_set_prec` or `ggml_flash_attn_ext_set_prec`."
        ) + " All are under `evidence.suspects` in report.json." * (
            len(proof.suspects) > MOST_LISTED
        )
    if proof.remedy == "left uncompiled":
        return f"Put `@torch.compiler.disable` on {_suspects(proof.suspects)}."
    return f"Keep {proof.remedy}: {_suspects(proof.suspects)}."


def _what_differs(fault: Fault) -> str | None:
    ours, theirs = fault.candidate_steps, fault.reference_steps
    if fault.lacked and fault.blamed:
        is_fused = fault.blamed.operation.name not in [step.name for step in theirs]
        is_fused = is_fused and len(ours) < len(theirs) - len(fault.lacked)
        advice = f"Add {all_of(fault.lacked)}{_between(fault.lacked, theirs)}."
        if fault.tensor:
            advice = f"Apply `{fault.tensor}`, as the reference does with {listed(fault.lacked)}."
        elif fault.lacked[-1].dtype == "bool":
            advice = (
                f"Mask here too what the reference does{words.line(fault.lacked[-1].location)}."
            )
        return advice + (
            f" If `{fault.blamed.operation.name}` cannot do that, use the reference's unfused form."
            * is_fused
        )
    if fault.extra:
        return f"Remove {all_of(fault.extra)}."
    if len(ours) == len(theirs) and fault.counterpart:
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if _call(a) != _call(b)]
        # Two frameworks spell one call in two ways, and that is not the difference.
        is_one_framework = all(a.ran_on == b.ran_on for a, b in pairs)
        if len(pairs) == 1 and (is_one_framework or _call(pairs[0][0])[0] == _call(pairs[0][1])[0]):
            wrong, right = pairs[0]
            if wrong.node and not right.node and right.constants.isdigit():
                return (
                    f"The graph holds {wrong.constants} where the reference has {right.constants} "
                    "for this input. If that comes from a shape, the export froze it: keep it a "
                    "tensor's size, with no `int()` or `len()` around it, and export again."
                )
            return f"Use {listed([right])}, as the reference does, in place of {listed([wrong])}."
    if fault.scale:
        return f"Multiply its result by {1 / fault.scale:.4g}."
    return None


def _call(operation: Operation) -> tuple[str, str]:
    return operation.name.lower().rstrip("_"), operation.constants


def _between(part: Sequence[Operation], steps: Sequence[Operation]) -> str:
    after = steps[steps.index(part[-1]) + 1 :] if part[-1] in steps else ()
    reader = next((step for step in after if step.shape == part[-1].shape), None)
    return f" before `{reader.name}`, as the reference does" if reader else ""


def _result(proof: Proof, before: Difference) -> str:
    after = proof.after
    if not after.is_finite:
        return f"the output still {amount(after)}"
    if not before.is_finite or not before.error:
        return f"the output is finite and off by {percent(after.error)}"
    gone = math.floor(1000 * (1 - after.error / before.error)) / 10
    change = f"the output's error goes from {percent(before.error)} to {percent(after.error)}"
    return f"{change} ({gone:g}% of it is gone)" if gone > 0 else change
