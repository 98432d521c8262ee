"""Where a candidate parts from its reference, and what cures it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.divergence import (
    Comparison,
    Fault,
    Kind,
    Measured,
    Operation,
    Variation,
)
from firstfault.rules import words
from firstfault.rules.divergence import conditioning, quantisation, slices
from firstfault.rules.divergence.fixes import fix_of, place_proved
from firstfault.rules.divergence.phrases import (
    all_of,
    amount,
    at_output,
    listed,
    named,
    sentences,
    worst_element,
)
from firstfault.rules.words import percent

_SAVED = "The capsule beside the report holds the tensors that show it."
_SMALLEST_NORMAL = {"float16": 6.1e-5}


def findings_of(results: Mapping[str, Comparison], worst: str) -> tuple[Finding, ...]:
    comparison = results[worst]
    found = [_of_fault(fault, results, worst) for fault in comparison.faults]
    # A fault that only another input brings out is a cause of its own.
    for name, other in results.items():
        for finding in (_of_fault(f, results, name) for f in other.faults[:1] if name != worst):
            if all((finding.op, finding.location) != (f.op, f.location) for f in found):
                found.append(replace(finding, capsule=None, saved=None))
    excused = (r for r in (comparison, *results.values()) if r.ruling and r.ruling.is_excused)
    if noisy := next(excused, None):
        found.append(conditioning.finding_of(noisy))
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
    fix = fix_of(fault, comparison.output.difference)
    ruling = conditioning.against_the_candidate(comparison.ruling) if is_first else None
    proved = None if fix and fix.tried else place_proved(fault, comparison.output.difference)
    cause = sentences(cause, _argument(fault), ruling, proved)
    suspects = fault.proof.suspects if fault.proof else ()
    others = [
        (operation.inner if operation else None, "inside that call"),
        (fault.symptom.operation.location if fault.symptom else None, "the error shows here"),
        *((step.inner or step.location, "missing in the candidate") for step in fault.missing),
        *(
            (step.inner or step.location, "missing in the candidate")
            for step in _telling(fault.lacked)
        ),
        *((step.location, "only in the candidate") for step in fault.extra),
        (fault.counterpart.location if fault.counterpart else None, "the reference's counterpart"),
        *((s.location, "also a suspect" if proved else "part of the fix") for s in suspects),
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
    is_harmless = fault.kind is Kind.OVERWRITE and fault.proof is None
    return Finding(
        rule=f"divergence/{fault.kind.value}",
        severity=Severity.WARNING if is_harmless else Severity.ERROR,
        title=title,
        cause=cause,
        op=operation.name if operation else None,
        module=operation.module if operation else None,
        count=fault.count,
        location=location,
        label=label,
        related=words.related(location, others),
        fix=fix,
        aftermath=at_output(comparison.output) if is_first else None,
        capsule=fault.capsule,
        saved=_SAVED if fault.capsule else None,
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
        **({"quantisation": asdict(fault.loss)} if fault.loss else {}),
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
            sentences(
                f"After the call, {fault.tensor} holds other values than before it. Whatever "
                "reads that tensor later gets the changed values.",
                _symptom(fault),
            ),
        )
    if fault.blamed is None:
        difference = comparison.output.difference
        return (
            f"the candidate's `{comparison.output.name}` {amount(difference)}",
            f"Up to {percent(comparison.limit)} would have passed. No single operation could be "
            f"shown to cause it. {worst_element(difference)}".strip()
            + " operations.csv shows where the error grows." * bool(comparison.operations),
        )
    blamed, operation = fault.blamed, fault.blamed.operation
    who, dtype, shown = named(operation), operation.dtype, blamed.own or blamed.inherited
    if fault.kind is Kind.EXCEPTION:
        return f"{who} raises in the candidate only", f"It raises {fault.exception}"
    if fault.loss:
        return quantisation.explanation(blamed, fault.loss)
    if fault.backward:
        return _of_gradient(fault, blamed)
    if fault.missing:
        return _of_missing(fault, blamed)
    if fault.lacked:
        return _of_lacked(fault, blamed)
    if fault.sliced and fault.kind is Kind.OPERATION:
        title, cause = slices.explanation(fault, blamed, fault.sliced)
        return title, sentences(cause, _steps(fault) if slices.has_other_steps(fault) else None)
    if fault.share and fault.symptom:
        return _of_term(fault, blamed, fault.symptom)
    if fault.kind is Kind.OVERFLOW:
        shown = blamed.inherited or shown
        # Widening what feeds it may do, since the result then stays in float32.
        suspects = fault.proof.suspects if fault.proof and fault.proof.cured else ()
        is_fed = suspects and (suspects[0].name, suspects[0].module) != (
            operation.name,
            operation.module,
        )
        fed = (
            f"; the cure starts at {named(suspects[0])}" if is_fed and not fault.counterpart else ""
        )
        return f"{who} overflows {dtype}{fed}", sentences(
            (fault.peak and f"In the reference it reaches {words.number(fault.peak)};") or None,
            f"{dtype} ends at {words.number(words.LARGEST.get(dtype))}.",
            shown and f"The candidate's result {amount(shown)}. {worst_element(shown)}",
            _symptom(fault),
        )
    if fault.kind is Kind.NONFINITE:
        shown = blamed.inherited or shown
        assert shown
        is_own = blamed.own is not None and not blamed.own.is_finite
        return f"{who} gives {'NaN' if shown.nans else 'infinity'} in {dtype}", sentences(
            f"Its operands are finite wherever the reference's are. Its result {amount(shown)}.",
            "It does so on the reference's own operands too." if is_own else None,
            worst_element(shown),
            _constants(operation),
            _symptom(fault),
        )
    if fault.kind is Kind.UNDERFLOW:
        return f"{who} underflows {dtype}", sentences(
            f"In the reference it is {words.number(fault.peak)} at most, and {dtype} loses digits "
            f"below {words.number(_SMALLEST_NORMAL.get(dtype, 1.2e-38))}.",
            shown and f"Its result {amount(shown)}. {worst_element(shown)}",
            _symptom(fault),
        )
    if fault.kind is Kind.LOST_PRECISION:
        return _of_lost_precision(fault, blamed)
    return f"{who} computes another result than the reference", sentences(
        shown
        and f"On the reference's inputs its result {amount(shown)}, where one rounding "
        f"makes up to {percent(blamed.floor)}. {worst_element(shown)}",
        f"It is the reference's times {fault.scale:.4g}." if fault.scale else None,
        f"It ran on {operation.ran_on}." if fault.counterpart is None else None,
        _steps(fault),
        fault.extra
        and f"Without {listed(fault.extra)}, the candidate gives the reference's result.",
    )


def _of_gradient(fault: Fault, blamed: Measured) -> tuple[str, str]:
    outcomes = {Kind.NONFINITE: "is not finite", Kind.OPERATION: "differs from the reference's"}
    outcome, operation = outcomes.get(fault.kind, "loses its precision"), blamed.operation
    own, inherited, before = blamed.own, blamed.inherited, fault.error_before_symptom
    shown = inherited or own
    return f"the gradient of {named(operation)} {outcome} in {operation.dtype}", sentences(
        inherited
        and f"The gradient that reaches it is off by {percent(before or 0)}; "
        f"the one that it passes back {amount(inherited)}.",
        shown and worst_element(shown),
        own and f"With the same operands and gradient on both sides, its backward {amount(own)}.",
        _steps(fault),
    )


def _of_missing(fault: Fault, blamed: Measured) -> tuple[str, str]:
    side = "before" if fault.candidate_steps else "after"
    last, many = named(fault.missing[-1]), len(fault.missing) - 1
    more = f" and {words.count(many, 'step')} before it are" if many else " is"
    return f"the reference's {last}{more} missing {side} {named(blamed.operation)}", sentences(
        fault.tensor and f"`{fault.tensor}` holds the same values on both sides.",
        f"The reference runs {all_of(fault.missing)} {'on it' if fault.tensor else 'here'}, "
        "and the candidate does not.",
        blamed.own and f"The candidate's result {amount(blamed.own)}.",
        "With the result of what is missing put in, the two agree again.",
    )


def _telling(steps: Sequence[Operation]) -> Sequence[Operation]:
    """Without the scaling around them."""
    return [step for step in steps if step.name.lower() not in ("mul", "div")] or steps


def _of_lacked(fault: Fault, blamed: Measured) -> tuple[str, str]:
    names = words.listed(list(dict.fromkeys(step.name for step in _telling(fault.lacked))), 5)
    what, left_out = f"the reference's {names}", all_of(fault.lacked)
    if fault.tensor:
        what = f"the reference's `{fault.tensor}`"
        left_out = f"`{fault.tensor}`, which {left_out} reads"
    elif fault.lacked[-1].dtype == "bool":
        what = "a part of the reference's mask"
    return f"{named(blamed.operation)} lacks {what}", sentences(
        blamed.own and f"On the reference's inputs its result {amount(blamed.own)}.",
        f"Run without {left_out}, the reference gives the candidate's result.",
        _steps(fault),
    )


def _of_term(fault: Fault, blamed: Measured, total: Measured) -> tuple[str, str]:
    dtype, shown = total.operation.dtype, total.inherited
    return f"{named(blamed.operation)} makes a sum overflow {dtype}", sentences(
        f"Its own result fits, and makes {percent(fault.share or 0)} of the largest value of",
        f"{named(total.operation)}. In the reference that reaches {words.number(fault.peak)};",
        f"{dtype} ends at {words.number(words.LARGEST.get(dtype))}.",
        shown and f"The candidate's sum {amount(shown)}. {worst_element(shown)}",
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
    return title, sentences(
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
    return f"{reader}`{fault.tensor}` {state}", sentences(
        "It holds the right values with its two axes swapped; being square, it fits either way."
        if fault.is_transposed
        else f"The tensor {amount(difference)}. {worst_element(difference)}",
        own and f"On the reference's inputs the operation's result {amount(own)}.",
        fault.counterpart and f"Its counterpart is {named(fault.counterpart)}.",
    )


def _symptom(fault: Fault) -> str | None:
    if fault.symptom is None or fault.symptom.inherited is None:
        return None
    before = fault.error_before_symptom
    operands = f" gets operands that are off by {percent(before)}, and its result" if before else ""
    return (
        f"Further on, {named(fault.symptom.operation)}{operands} {amount(fault.symptom.inherited)}."
    )


def _argument(fault: Fault) -> str | None:
    if (argument := fault.argument) is None:
        return None
    if argument.name == "scale":
        return f"The reference scales the attention scores by {argument.value:g}, unlike this call."
    sides = ["candidate", "reference"]
    unbiased, biased = reversed(sides) if argument.is_in_reference else sides
    return (
        f"The {unbiased}'s `{argument.operation.name}` is unbiased: it divides the variance by "
        f"n - 1, and the {biased} by n. With `correction=0` there, the outputs differ by "
        f"{percent(argument.after.error)}."
    )


def _constants(operation: Operation) -> str | None:
    return f"Its constants: {operation.constants}." if operation.constants else None


def _steps(fault: Fault) -> str | None:
    if not fault.candidate_steps:
        return None
    other, ours = fault.counterpart, listed(fault.candidate_steps)
    if other is None and not fault.reference_steps:
        return f"It is enough to compile {ours}."
    return sentences(
        other and f"Its counterpart is {f'`{other.node}`' if other.is_stored else named(other)}.",
        f"Since the last tensors that agree, the candidate runs {ours} "
        f"and the reference {listed(fault.reference_steps)}.",
    )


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
    operation, change = variation.operation, amount(variation.difference)
    title = f"the {variation.side} is nondeterministic"
    cause = (
        f"Run twice on one input, its second output {change} against the first. A difference of "
        "that size between the two sides says nothing, and was not counted as a fault."
    )
    if operation:
        title += f": {named(operation)} draws random numbers"
    if variation.given:
        cause = (
            f"Two runs had computed the same until then, and yet {variation.given} differs. "
            "Each copy was given the reference's inputs, so its nodes were still compared."
        )
    advice = "Call `model.eval()`, or pass the random numbers in as an input."
    if variation.is_program:
        advice = "Give the program a fixed seed, greedy sampling or one thread."
    return Finding(
        rule="divergence/nondeterministic",
        severity=Severity.NOTE,
        title=title,
        cause=cause,
        op=operation.name if operation else None,
        module=operation.module if operation else None,
        location=operation.location if operation else None,
        fix=Fix(advice),
        evidence={"between_runs": asdict(variation.difference)},
    )
