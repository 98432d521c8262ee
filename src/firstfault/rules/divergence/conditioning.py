"""What float64 says of a difference between two sides."""

from __future__ import annotations

from dataclasses import asdict

from firstfault.findings import Finding, Severity
from firstfault.observations.divergence import Comparison, Ruling
from firstfault.rules import words
from firstfault.rules.divergence.phrases import amount, named, sentences
from firstfault.rules.words import percent

_NEARER = 3


def _distances(ruling: Ruling) -> str:
    return (
        f"Against the reference in float64, the reference's `{ruling.output}` "
        f"{amount(ruling.reference)} and the candidate's {amount(ruling.candidate)}."
    )


def against_the_candidate(ruling: Ruling | None) -> str | None:
    if ruling is None or not ruling.reference.error < ruling.candidate.error / _NEARER:
        return None
    size = f"off by {percent(ruling.reference.error)}" if ruling.reference.error else "exact"
    return f"Run in float64, the reference confirms its output, which is {size}."


def finding_of(comparison: Comparison) -> Finding:
    ruling = comparison.ruling
    assert ruling
    amplifier = ruling.amplifier
    operation = amplifier.operation if amplifier else None
    is_nearer = ruling.candidate.error < ruling.reference.error / _NEARER
    verdict = "the candidate is the more exact side" if is_nearer else "neither side is at fault"
    if operation:
        title = f"{named(operation)} is ill-conditioned on this input: {verdict}"
    else:
        title = f"the reference's own rounding explains the difference: {verdict}"
    return Finding(
        rule="divergence/ill-conditioned",
        severity=Severity.NOTE,
        title=title,
        cause=sentences(
            _distances(ruling),
            amplifier
            and f"With its operands moved by {percent(amplifier.before)}, which rounding does, the "
            f"result of `{amplifier.operation.name}` moves by {percent(amplifier.after)}.",
        ),
        op=operation.name if operation else None,
        module=operation.module if operation else None,
        location=operation.location if operation else None,
        label=words.tensor(operation.dtype, operation.shape) if operation else None,
        evidence={
            "reference_against_float64": asdict(ruling.reference),
            "candidate_against_float64": asdict(ruling.candidate),
        },
    )
