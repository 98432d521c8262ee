"""What is remembered of each optimizer's past."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from firstfault.observations.nonfinite import StepRecord, Training
from firstfault.watch import sites

STEPS_KEPT = 256


@dataclass
class Ledger:
    optimizer: str | None  # None for hand-written updates.
    created_at: sites.Site | None = None
    step: int = 0
    # Keyword arguments of StepRecord; building that every step would cost more.
    history: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=STEPS_KEPT))
    first_weight_norm: float | None = None
    finite_at: int | None = None
    # Parameters that no update made non-finite, each with `finite_at` as it was then.
    tolerated: dict[int, int | None] = field(default_factory=dict)
    baseline: tuple[int, int] | None = None  # When `tolerated` was last brought up to date.
    skipped_bad_losses: int = 0

    def tolerate(self, parameters: Iterable[Tensor]) -> None:
        self.tolerated = {id(p): self.last_finite(p) for p in parameters}

    def last_finite(self, parameter: Tensor) -> int | None:
        return self.tolerated.get(id(parameter), self.finite_at)

    def training(self, **present: Any) -> Training:
        return Training(
            optimizer=self.optimizer,
            history=tuple(StepRecord(**record) for record in self.history),
            first_weight_norm=self.first_weight_norm,
            created_at=sites.location_of(self.created_at),
            **present,
        )


class Backup:
    """Weights as they were before an update that may spoil them."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._copies = [
            (p, p.detach().to("cpu", copy=True)) for p in parameters if p.grad is not None
        ]

    def restore(self) -> None:
        for parameter, copy in self._copies:
            parameter.data.copy_(copy)
