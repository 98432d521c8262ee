"""What to change where a candidate parts from its reference, and how that was proved."""

from __future__ import annotations

import math
from collections.abc import Sequence

from firstfault.findings import Attempt, Fix
from firstfault.observations.divergence import Difference, Fault, Kind, Operation, Proof
from firstfault.rules import words
from firstfault.rules.divergence.phrases import MOST_LISTED, amount, listed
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


def fix_of(fault: Fault, before: Difference) -> Fix:
    proof = fault.proof
    if fault.kind is Kind.OVERWRITE and proof is None:
        return Fix("Copy the tensor before changing it.")
    if fault.kind is Kind.OUTPUT:
        return Fix("Look in operations.csv for where the inherited error first grows.")
    if fault.kind is Kind.OVERWRITE:
        advice = "Use the form that does not work in place, or copy the tensor first."
    elif fault.missing:
        many = f", and in {words.count(fault.count - 1, 'later layer')}" * (fault.count > 1)
        advice = f"Add {listed(fault.missing)} here{many}."
    elif fault.kind is Kind.WEIGHT:
        verb = "Transpose" if fault.is_transposed else "Convert again"
        many = f" and its like in {words.count(fault.count - 1, 'later layer')}" * (fault.count > 1)
        many = f" and {words.listed(fault.other_tensors)}" if fault.other_tensors else many
        advice = f"{verb} `{fault.tensor}`{many}."
    elif proof is None or not proof.suspects or proof.remedy == "taken from the reference":
        advice = "Make it compute what the reference does."
        if fault.kind is Kind.OVERFLOW:
            advice = "Keep it, and what follows until the values fit again, in float32."
    elif not proof.cured:
        advice = "No change that was tried cures it."
    elif proof.remedy == "summed in float32":
        advice = (
            f"Ask for `GGML_PREC_F32` on {_suspects(proof.suspects)}, with "
            "`ggml_mul_mat_set_prec` or `ggml_flash_attn_ext_set_prec`."
        ) + " All are under `evidence.suspects` in report.json." * (
            len(proof.suspects) > MOST_LISTED
        )
    elif proof.remedy == "left uncompiled":
        advice = f"Put `@torch.compiler.disable` on {_suspects(proof.suspects)}."
    else:
        advice = f"Keep {proof.remedy}: {_suspects(proof.suspects)}."
    if proof is None or not proof.calls_changed:
        return Fix(advice)
    result = _result(proof, before)
    remedy = f"{words.count(len(proof.suspects), 'suspect')} {proof.remedy}"
    lines = [
        f"{advice} {'Verified' if proof.cured else 'Tried'}: with {remedy}, {result}. "
        f"The change took effect in {words.count(proof.calls_changed, 'call')}."
    ]
    if proof.is_out_of_time:
        lines[0] += " Fewer might do: the search for them ran out of time."
    if proof.code:
        lines += ["This cures it too:", *(f"    {c}" for c in proof.code)]
    return Fix("\n".join(lines), proof.cured, tried=(Attempt(remedy, proof.cured, result),))


def _result(proof: Proof, before: Difference) -> str:
    after = proof.after
    if not after.is_finite:
        return f"the output still {amount(after)}"
    if not before.is_finite or not before.error:
        return f"the output is finite and off by {percent(after.error)}"
    gone = math.floor(1000 * (1 - after.error / before.error)) / 10
    change = f"the output's error goes from {percent(before.error)} to {percent(after.error)}"
    return f"{change} ({gone:g}% of it is gone)" if gone > 0 else change
