"""One update in numbers. This is all that the core, the rules and metrics.csv know of it."""

from __future__ import annotations

from dataclasses import dataclass

from firstfault.observations.common import Shape


@dataclass(slots=True)
class StepSummary:
    step: int
    epoch: int | None = None
    loss: float | None = None
    gradient_norm: float | None = None  # As the update got it.
    is_clipped: bool = False
    norm_before_clipping: float | None = None
    weight_norm: float | None = None  # After the update.
    rate: float | None = None
    batch_shape: Shape | None = None
    model_calls: int = 0
