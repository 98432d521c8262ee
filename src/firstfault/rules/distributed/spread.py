"""A NaN that the averaging of gradients gave to every rank, blamed on the one that made it."""

from __future__ import annotations

from dataclasses import replace

from firstfault.findings import Finding
from firstfault.findings.ranks import named
from firstfault.observations.distributed import Spread
from firstfault.rules import words

_SAMPLES_SHOWN = 6
_SAMPLES_KEPT = 256


def with_spread(finding: Finding, spread: Spread) -> Finding:
    others = [rank for rank in spread.rank_group if rank not in spread.makers]
    makers, first = named(spread.makers), spread.makers[0]
    if not others:
        origin = f"Every rank's own step shows it; the figures are rank {first}'s."
        origin = origin if spread.replayed else "Every rank holds it."
    elif spread.replayed:
        clean = [rank for rank in others if rank in spread.clean]
        origin = words.sentences(
            f"It is made on {makers}, and reached {named(others)} with the shared gradients.",
            f"Replayed alone, the step is finite on {named(clean)}." if clean else None,
        )
    else:
        origin = f"The loss was not finite on {makers}, and finite on {named(others)}."
    evidence = {"party": list(spread.rank_group), "samples": list(spread.samples[:_SAMPLES_KEPT])}
    return replace(
        finding,
        ranks=spread.makers,
        cause=words.sentences(finding.cause, origin, _samples(spread) if others else None),
        evidence={**finding.evidence, **evidence},
    )


def _samples(spread: Spread) -> str | None:
    if spread.sample:
        return f"By its first dimension, the bad element belongs to {words.sample(spread.sample)}."
    if not spread.samples:
        return None
    shown = ", ".join(map(str, spread.samples[:_SAMPLES_SHOWN]))
    more = len(spread.samples) - _SAMPLES_SHOWN
    rest = f" and {more} more" if more > 0 else ""
    return f"The batch of rank {spread.makers[0]} held the samples {shown}{rest}."
