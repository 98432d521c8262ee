"""Where a candidate parts from its reference, and what cures it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from firstfault.findings import Attempt, Finding, Fix, Severity
from firstfault.observations.divergence import (
    Comparison,
    Difference,
    Fault,
    Kind,
    Measured,
    Operation,
    Proof,
    Variation,
)
from firstfault.rules import words
from firstfault.rules.divergence_words import amount, at_output, named, percent, worst_element

_MOST_LISTED = 6
_SMALLEST_NORMAL = {"float16": 6.1e-5}


def findings_of(results: Mapping[str, Comparison], worst: str) -> tuple[Finding, ...]:
    comparison = results[worst]
    found = [_of_fault(fault, results, worst) for fault in comparison.faults]
    # A fault that only another input brings out is a cause of its own.
    for name, other in results.items():
        for finding in (_of_fault(f, results, name) for f in other.faults[:1] if name != worst):
            if all((finding.op, finding.location) != (f.op, f.location) for f in found):
                found.append(replace(finding, capsule=None, saved=None))
    if comparison.strays:
        found.append(_of_strays(comparison.strays))
    if variation := next(filter(None, (r.variation for r in results.values())), None):
        found.append(_of_variation(variation))
    return tuple(found)


def _of_fault(fault: Fault, results: Mapping[str, Comparison], name: str) -> Finding:
    comparison, blamed = results[name], fault.blamed
    operation = blamed.operation if blamed else None
    location = operation.location if operation else None
    label = words.tensor(operation.dtype, operation.shape) if operation else None
    if location is None and fault.counterpart:  # A graph has no lines.
        location, label = fault.counterpart.location, "the reference's counterpart"
    title, cause = _explanation(fault, comparison)
    is_first = fault is comparison.faults[0]
    others = [
        (fault.symptom.operation.location if fault.symptom else None, "the error shows here"),
        (fault.counterpart.location if fault.counterpart else None, "the reference's counterpart"),
        *((s.location, "part of the fix") for s in (fault.proof.suspects if fault.proof else ())),
    ]
    output = asdict(comparison.output.difference)
    evidence: dict[str, Any] = {"input": name, "output": output, "tensor": fault.tensor}
    if blamed:
        evidence |= _evidence(fault, blamed)
    if len(results) > 1:
        affected = sum(bool(result.faults) for result in results.values())
        errors = (f"{n} {amount(r.output.difference, short=True)}" for n, r in results.items())
        cause += (
            f"\nThese figures are for {name}. {affected} of {len(results)} inputs have a fault; "
            f"their errors at the output: {', '.join(errors)}."
        )
    saved = f"The operation's inputs and results are in `{fault.saved}/`, beside the report."
    return Finding(
        rule=f"divergence/{fault.kind.value}",
        severity=Severity.WARNING if fault.kind is Kind.OVERWRITE else Severity.ERROR,
        title=title,
        cause=cause,
        op=operation.name if operation else None,
        module=operation.module if operation else None,
        count=fault.count,
        location=location,
        label=label,
        related=words.related(location, others),
        fix=_fix(fault, comparison.output.difference),
        aftermath=at_output(comparison.output) if is_first else None,
        capsule=fault.capsule,
        saved=saved if fault.saved else None,
        evidence=evidence,
    )


def _evidence(fault: Fault, blamed: Measured) -> dict[str, Any]:
    columns = {"own": blamed.own, "inherited": blamed.inherited}
    known = {name: found for name, found in columns.items() if found and not found.problem}
    table = [
        ["", *known],
        ["NMSE", *(f"{d.nmse:.2g}" for d in known.values())],
        ["largest error", *(words.number(d.largest) for d in known.values())],
        ["NaNs", *(f"{d.nans:,}" for d in known.values())],
        ["stray infinities", *(f"{d.infinities:,}" for d in known.values())],
    ]
    suspects = fault.proof.suspects if fault.proof else ()
    return {
        **{name: found and asdict(found) for name, found in columns.items()},
        "floor": blamed.floor,
        "node": blamed.operation.node,
        "ran_on": blamed.operation.ran_on,
        "position": fault.position,
        "suspects": [{"op": s.name, "module": s.module, "node": s.node} for s in suspects],
        "output_after_fix": asdict(fault.proof.after) if fault.proof else None,
        "table_title": "error",
        "table": table if known else None,
    }


def _explanation(fault: Fault, comparison: Comparison) -> tuple[str, str]:
    if fault.kind is Kind.WEIGHT:
        return _of_weight(fault)
    if fault.kind is Kind.OVERWRITE:
        who = named(fault.blamed.operation) if fault.blamed else "the candidate"
        return (
            f"{who} changes {fault.tensor}, which the reference leaves alone",
            f"After the call, {fault.tensor} holds other values than before it. Whatever reads "
            "that tensor later gets the changed values.",
        )
    if fault.blamed is None:
        difference = comparison.output.difference
        return (
            f"the candidate's `{comparison.output.name}` {amount(difference)}",
            f"Up to {percent(comparison.limit)} would have passed. No single operation could be "
            f"shown to cause it. {worst_element(difference)}".strip(),
        )
    blamed, operation = fault.blamed, fault.blamed.operation
    who, dtype, shown = named(operation), operation.dtype, blamed.own or blamed.inherited
    if fault.kind is Kind.EXCEPTION:
        return f"{who} raises in the candidate only", f"It raises {fault.exception}"
    if fault.backward:
        assert blamed.inherited
        outcome = "loses its precision" if blamed.inherited.is_finite else "is not finite"
        return f"the gradient of {who} {outcome} in {dtype}", _sentences(
            f"The gradient that reaches it is off by {percent(fault.error_before_symptom or 0)}; "
            f"the one that it passes back {amount(blamed.inherited)}.",
            worst_element(blamed.inherited),
        )
    if fault.kind is Kind.OVERFLOW:
        shown = blamed.inherited or shown
        # A residual sum overflows through what is added to it, and that is what the fix widens.
        suspects = fault.proof.suspects if fault.proof and fault.proof.cured else ()
        is_fed = suspects and (suspects[0].name, suspects[0].module) != (
            operation.name,
            operation.module,
        )
        fed = (
            f"; the cure starts at {named(suspects[0])}" if is_fed and not fault.counterpart else ""
        )
        return f"{who} overflows {dtype}{fed}", _sentences(
            (fault.peak and f"In the reference it reaches {words.number(fault.peak)};") or None,
            f"{dtype} ends at {words.number(words.LARGEST.get(dtype))}.",
            shown and f"The candidate's result {amount(shown)}. {worst_element(shown)}",
            _symptom(fault),
        )
    if fault.kind is Kind.NONFINITE:
        shown = blamed.inherited or shown
        assert shown
        is_own = blamed.own is not None and not blamed.own.is_finite
        return f"{who} gives {'NaN' if shown.nans else 'infinity'} in {dtype}", _sentences(
            f"Its operands are finite wherever the reference's are. Its result {amount(shown)}.",
            "It does so on the reference's own operands too." if is_own else None,
            worst_element(shown),
            _constants(operation),
            _symptom(fault),
        )
    if fault.kind is Kind.UNDERFLOW:
        return f"{who} underflows {dtype}", _sentences(
            f"In the reference it is {words.number(fault.peak)} at most, and {dtype} loses digits "
            f"below {words.number(_SMALLEST_NORMAL.get(dtype, 1.2e-38))}.",
            shown and f"Its result {amount(shown)}. {worst_element(shown)}",
            _symptom(fault),
        )
    if fault.kind is Kind.LOST_PRECISION:
        return _of_lost_precision(fault, blamed)
    return f"{who} computes another result than the reference", _sentences(
        shown
        and f"On the reference's inputs its result {amount(shown)}, where one rounding "
        f"makes up to {percent(blamed.floor)}. {worst_element(shown)}",
        f"It is the reference's times {fault.scale:.4g}." if fault.scale else None,
        f"It ran on {operation.ran_on}." if fault.counterpart is None else None,
        _steps(fault),
    )


def _of_lost_precision(fault: Fault, blamed: Measured) -> tuple[str, str]:
    operation, own = blamed.operation, blamed.own
    who, dtype = named(operation), operation.dtype
    if fault.symptom:
        title = (
            f"{who} loses precision in {dtype}, and `{fault.symptom.operation.name}` amplifies it"
        )
    else:
        title = f"{who} loses precision in {dtype}"
    grown = blamed.inherited if not fault.symptom else None
    return title, _sentences(
        own and f"By itself it {amount(own)}. {worst_element(own)}",
        grown and f"In the whole run it {amount(grown)}." if grown != own else None,
        _symptom(fault),
    )


def _of_weight(fault: Fault) -> tuple[str, str]:
    blamed, difference = fault.blamed, fault.tensor_difference
    assert difference
    state = "is transposed" if fault.is_transposed else "differs from the reference's"
    reader = f"{named(blamed.operation)} reads a wrong weight: " if blamed else ""
    own = blamed.own if blamed else None
    return f"{reader}`{fault.tensor}` {state}", _sentences(
        "It holds the right values with its two axes swapped; being square, it fits either way."
        if fault.is_transposed
        else f"The tensor {amount(difference)}. {worst_element(difference)}",
        own and f"On the reference's inputs the operation's result {amount(own)}.",
        fault.counterpart and f"Its counterpart is {named(fault.counterpart)}.",
    )


def _sentences(*parts: object) -> str:
    """Takes the result of `measurement and text`, too."""
    return words.sentences(*(part for part in parts if isinstance(part, str)))


def _symptom(fault: Fault) -> str | None:
    if fault.symptom is None or fault.symptom.inherited is None:
        return None
    before = fault.error_before_symptom
    operands = f" gets operands that are off by {percent(before)}, and its result" if before else ""
    return (
        f"Further on, {named(fault.symptom.operation)}{operands} {amount(fault.symptom.inherited)}."
    )


def _constants(operation: Operation) -> str | None:
    return f"Its constants: {operation.constants}." if operation.constants else None


def _steps(fault: Fault) -> str | None:
    def listed(steps: Sequence[Operation]) -> str:
        calls = [f"`{s.name}({s.constants})`" if s.constants else f"`{s.name}`" for s in steps]
        if len({step.module for step in steps}) > 1:
            calls = [call + words.inside(s.module) for call, s in zip(calls, steps, strict=True)]
        if len(calls) > _MOST_LISTED + 1:  # The first may read a wrong weight.
            calls[_MOST_LISTED // 2 : -_MOST_LISTED // 2] = ["..."]
        return ", ".join(calls) or "nothing"

    if not fault.candidate_steps:
        return None
    return _sentences(
        fault.counterpart and f"Its counterpart is {named(fault.counterpart)}.",
        f"Since the last tensors that agree, the candidate runs {listed(fault.candidate_steps)} "
        f"and the reference {listed(fault.reference_steps)}.",
    )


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
        shown = words.listed(list(dict.fromkeys(found)), _MOST_LISTED)
        parts.append(shown if not name else f"`{name}` in {shown}" if shown else f"`{name}`")
    return "; ".join(parts)


def _fix(fault: Fault, before: Difference) -> Fix:
    proof = fault.proof
    if fault.kind is Kind.OVERWRITE and proof is None:
        return Fix("Copy the tensor before changing it.")
    if fault.kind is Kind.OUTPUT:
        return Fix("Look in operations.csv for where the inherited error first grows.")
    if fault.kind is Kind.WEIGHT:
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
        kinds = words.listed(list(dict.fromkeys(suspect.name for suspect in proof.suspects)))
        advice = (
            f"Have {kinds} summed in float32, not float16: ask for `GGML_PREC_F32` on each such "
            "node, with `ggml_mul_mat_set_prec` or `ggml_flash_attn_ext_set_prec`."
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


def _of_strays(strays: Sequence[Operation]) -> Finding:
    places = Counter(f"`{stray.name}` on {stray.ran_on}" for stray in strays)
    return Finding(
        rule="divergence/placement",
        severity=Severity.WARNING,
        title=f"the reference did not run on the CPU alone: {next(iter(places))}",
        cause=(
            f"The scheduler placed {', '.join(f'{n:,} {what}' for what, n in places.items())}. "
            "Those operations were not compared with the CPU's result."
        ),
        op=strays[0].name,
        count=len(strays),
        fix=Fix("Use a build of the program that lacks that backend, or hide its device."),
    )


def _of_variation(variation: Variation) -> Finding:
    operation = variation.operation
    return Finding(
        rule="divergence/nondeterministic",
        severity=Severity.NOTE,
        title=f"the {variation.side} is nondeterministic"
        + (f": {named(operation)} draws random numbers" if operation else ""),
        cause=(
            f"Run twice on one input, its second output {amount(variation.difference)} against "
            "the first. A difference of that size between the two sides says nothing, and was "
            "not counted as a fault."
        ),
        op=operation.name if operation else None,
        module=operation.module if operation else None,
        location=operation.location if operation else None,
        fix=Fix("Call `model.eval()`, or pass the random numbers in as an input."),
        evidence={"between_runs": asdict(variation.difference)},
    )
