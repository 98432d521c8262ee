"""Judge by the outputs alone, where inner tensors cannot be compared."""

from __future__ import annotations

from firstfault.compare import metrics
from firstfault.observations.divergence import (
    Comparison,
    Fault,
    Kind,
    Operation,
    OutputChange,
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


def by_outputs(
    output: OutputChange, limit: float, variation: Variation | None = None
) -> Comparison:
    limit = above_noise(limit, variation)
    faults = (Fault(kind=Kind.OUTPUT),) if output.difference.error > limit else ()
    return Comparison(output=output, limit=limit, faults=faults, variation=variation)
