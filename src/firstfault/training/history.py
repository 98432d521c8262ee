"""What is remembered of a training's updates, and of one attempt at an update."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from firstfault.observations.nonfinite import Training
from firstfault.observations.summary import StepSummary
from firstfault.training.diagnosis import Diagnosis
from firstfault.watched import sites

STEPS_KEPT = 256  # Enough to show a slow explosion from its start.
_RECENT_STEPS = 20  # A median of so many is steady, and still follows the training.


@dataclass(eq=False)
class History:
    """The past of one optimizer, or of whatever else makes a training's updates."""

    optimizer: str | None  # Its name; None for hand-written updates.
    created_at: sites.Site | None = None
    created_as: int = 0  # On the adapter's clock of creations and writes.
    updated_at: sites.Site | None = None
    step: int = 0
    trial: int = 0  # Which of the run's trainings it belongs to.
    summaries: deque[StepSummary] = field(default_factory=lambda: deque(maxlen=STEPS_KEPT))
    first_weight_norm: float | None = None
    start: tuple[Callable[[], Any], float] | None = None  # One weight, weakly, and its first norm.
    first_rate: float | None = None
    finite_at: int | None = None
    # By id, the weights that no update made non-finite, each with `finite_at` as it was then.
    tolerated: dict[int, int | None] = field(default_factory=dict)
    skipped_bad_losses: int = 0
    faults: deque[int] = field(default_factory=lambda: deque(maxlen=STEPS_KEPT))  # Their steps.
    is_diagnosed: bool = False  # A finding says why it does not learn.
    had_a_copy: bool = False  # That was trained to find out why it does not learn.
    has_targets: bool = False  # Its loss compares a model's results with targets from the data.
    first_loss: float | None = None
    ceiling: float = math.inf  # A higher loss is a spike.
    resumed_ceiling: float = math.inf  # Of a training that began on trained weights.
    next_ceiling: float = math.inf  # The step at which to renew it.
    next_fingerprint: float = 0  # The step that gets one.
    ruined: bool = False  # A bad update went ahead, and its weights have not been replaced since.

    def training(self, **present: Any) -> Training:
        return Training(
            optimizer=self.optimizer,
            history=tuple(self.summaries),
            first_weight_norm=self.first_weight_norm,
            created_at=sites.location_of(self.created_at),
            **present,
        )

    @property
    def is_empty(self) -> bool:
        """Whether each update that is remembered had a loss of 0, and no gradient but 0."""
        return {(past.loss, past.gradient_norm) for past in self.summaries} == {(0, 0)}

    @property
    def rates(self) -> set[float | None]:
        return {summary.rate for summary in self.summaries}

    @property
    def steady_rate(self) -> float | None:
        """The first update's rate, if each one that is remembered had it too."""
        return self.first_rate if self.rates == {self.first_rate} else None

    @property
    def earlier_weight_norm(self) -> float:
        """Before the latest update; 0 if it was not measured."""
        return (self.summaries[-2].weight_norm if len(self.summaries) > 1 else None) or 0.0

    def usual(self, figure: Literal["loss", "gradient_norm"]) -> float | None:
        recent = [getattr(summary, figure) for summary in self.summaries][-_RECENT_STEPS:]
        known = [abs(number) for number in recent if number and math.isfinite(number)]
        return statistics.median(known) if known else None

    def tolerate(self, weights: Iterable[Any]) -> None:
        self.tolerated = {id(weight): self.last_finite(weight) for weight in weights}

    def last_finite(self, weight: Any) -> int | None:
        return self.tolerated.get(id(weight), self.finite_at)


class Reading(NamedTuple):
    """What is not finite just before an update. The core only hands these things back."""

    bad: Sequence[Any] = ()  # The weights with such gradients.
    bad_loss: Any = None
    bad_buffers: Sequence[Any] = ()
    skipped: bool = False  # By a loss scaler.
    scale: float = 1.0


class Attempt:
    """One attempt at an update. Each adapter adds its tensors."""

    trusted = True  # It is known to write a bad gradient into the weights; another may clean it.
    has_closure = False
    evaluation = 0  # Of the optimizer's closure, within this update.
    line_search: bool | None = None  # None where the optimizer has no such option.
    skipped = False  # By a loss scaler.
    dropped = False  # By us.
    retried = False  # Dropped, to be made again.
    held_back: int | None = None  # If the device judged it: how many more were asked for meanwhile.
    bad: Sequence[Any] = ()  # The weights whose gradients were not finite.
    backup: Any = None
    diagnosis: Diagnosis | None = None  # Of a line search's first trial point that overflowed.
    trial_weight_norm: float | None = None  # At that point.
    trial: int | None = None  # For its finding, if this update's fault ends a training.

    def __init__(self, history: History, site: sites.Site | None) -> None:
        self.history = history
        self.site = site
        self.step = history.step
        self.summary = StepSummary(history.step)

    @property
    def place(self) -> str:
        return f" at line {self.site.line}" if self.site else ""

    def training(self, **present: Any) -> Training:
        return self.history.training(
            update_at=sites.location_of(self.site),
            evaluation=self.evaluation,
            line_search=self.line_search,
            trial_weight_norm=self.trial_weight_norm,
            **present,
        )
