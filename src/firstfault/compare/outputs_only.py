"""Judge by the outputs alone, where inner tensors cannot be compared."""

from __future__ import annotations

from dataclasses import replace

from firstfault.compare import metrics
from firstfault.observations.divergence import (
    Comparison,
    Fault,
    Kind,
    Operation,
    OutputChange,
    Ruling,
    Variation,
)

_NOISE_MARGIN = 4  # Times the difference between two runs of a nondeterministic model.


def variation_of(
    side: str,
    first: metrics.Outputs,
    second: metrics.Outputs,
    floor: float,
    drawing: Operation | None = None,
) -> Variation | None:
    spread = metrics.output_change(first, second).difference
    is_steady = spread.error <= 8 * floor  # Threads may sum in another order.
    return None if is_steady else Variation(side=side, difference=spread, operation=drawing)


def above_noise(limit: float, variation: Variation | None) -> float:
    return max(limit, _NOISE_MARGIN * variation.difference.error) if variation else limit


def ruled(comparison: Comparison, ruling: Ruling | None, tolerance: float | None) -> Comparison:
    """Drop the faults that float64 excuses. One before the amplifier is still a fault."""
    if ruling is None:
        return comparison
    checked, faults = comparison.checked | {"ill-conditioned"}, comparison.faults
    if ruling.is_excused:
        first, amplifier = faults[0] if faults else None, ruling.amplifier
        is_earlier = first and first.reference_steps and amplifier
        if first and is_earlier and amplifier and amplifier.operation not in first.reference_steps:
            return replace(comparison, faults=(first,), checked=checked)
        faults = () if tolerance is None else (Fault(kind=Kind.OUTPUT),)
    return replace(comparison, faults=faults, ruling=ruling, checked=checked)


def by_outputs(
    output: OutputChange, limit: float, variation: Variation | None = None
) -> Comparison:
    limit = above_noise(limit, variation)
    faults = (Fault(kind=Kind.OUTPUT),) if output.difference.error > limit else ()
    return Comparison(output=output, limit=limit, faults=faults, variation=variation)
