"""What is remembered of an optimizer's updates, in any framework."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from firstfault.observations.nonfinite import StepRecord, Training
from firstfault.watched import sites

STEPS_KEPT = 256
_RECENT_STEPS = 20


@dataclass(eq=False)
class History:
    optimizer: str | None  # None for hand-written updates.
    created_at: sites.Site | None = None
    created_as: int = 0  # On the adapter's clock of creations and writes.
    updated_at: sites.Site | None = None
    step: int = 0
    trial: int = 0  # Which of the run's trainings it belongs to.
    # Keyword arguments of StepRecord; building that every step would cost more.
    history: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=STEPS_KEPT))
    first_weight_norm: float | None = None
    start: tuple[Callable[[], Any], float] | None = None  # One weight, weakly, and its first norm.
    first_rate: float | None = None
    finite_at: int | None = None
    skipped_bad_losses: int = 0
    faults: deque[int] = field(default_factory=lambda: deque(maxlen=STEPS_KEPT))  # Their steps.
    ruined: bool = False  # A bad update went ahead, and its weights have not been replaced since.

    def training(self, **present: Any) -> Training:
        return Training(
            optimizer=self.optimizer,
            history=tuple(StepRecord(**record) for record in self.history),
            first_weight_norm=self.first_weight_norm,
            created_at=sites.location_of(self.created_at),
            **present,
        )

    @property
    def is_empty(self) -> bool:
        """Whether each update that is remembered had a loss of 0, and no gradient but 0."""
        figures = (record.get(key) for record in self.history for key in ("loss", "gradient_norm"))
        return set(figures) == {0}

    def usual(self, figure: str) -> float | None:
        recent = [record.get(figure) for record in self.history][-_RECENT_STEPS:]
        known = [abs(number) for number in recent if number and math.isfinite(number)]
        return statistics.median(known) if known else None
