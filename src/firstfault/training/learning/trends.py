"""What the curves alone show. These are symptoms, and so never findings."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise

from firstfault.observations.summary import StepSummary
from firstfault.training.history import History

RECENT = 16  # Updates. Their median is steady, and still follows the training.
SPIKE = 5.0  # Times the usual loss. Batches alone differ by less, until a model has converged.
JUMP = 3.0  # Times the loss on the same batches, which has no such noise.
AT_CHANCE = 0.85  # Of a constant's loss. Below it, a model has learnt something.
RESUMING = 256  # Updates. A schedule that starts again has warmed up by then.
AFTERMATH = 32  # Updates after a spike, to see whether the run recovers.
CYCLES = (
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "OneCycleLR",
)  # They raise the rate on purpose.
_FALLEN = 0.8  # Of the first losses.
_RANGE_TEST = 10.0  # Times the rate, after the first quarter. A linear warm-up has 4 at most.
_FEWEST = 8  # Updates, before any loss is called usual.
_USUAL_UPDATES = 32
_WIDEST = 4.0  # Times the median. Even a converged model's upper quartile is lower.
_RAISED = 3.0  # No warm-up or cycle raises a rate so much from one update to the next.


def losses_in(summaries: Iterable[StepSummary]) -> list[float]:
    return [s.loss for s in summaries if s.loss is not None and math.isfinite(s.loss)]


def latest(history: History, count: int) -> list[StepSummary]:
    return list(islice(reversed(history.summaries), count))[::-1]


def level(history: History, count: int = RECENT) -> float | None:
    losses = losses_in(latest(history, count))
    return statistics.median(losses) if losses else None


def has_fallen(history: History) -> bool:
    return (level(history) or 0) < _FALLEN * (history.first_loss or 0)


def watch_for_spikes(history: History, *, is_resumed: bool) -> None:
    """At one of the first updates. Trained weights have a usual loss from the start."""
    if history.first_loss is None:
        history.first_loss, history.next_ceiling = level(history), _FEWEST
        if is_resumed and (history.first_loss or 0) > 0:
            history.ceiling = history.resumed_ceiling = JUMP * (history.first_loss or 0)


def renew_ceiling(history: History) -> None:
    """A loss above it is a spike. One that is not always positive has no scale to judge by."""
    losses = sorted(losses_in(latest(history, _USUAL_UPDATES)))
    is_known = len(losses) >= _FEWEST and losses[0] > 0
    history.ceiling = math.inf
    if is_known:  # The median still holds where every third batch has a bad sample.
        middle, upper = losses[len(losses) // 2], losses[3 * len(losses) // 4]
        history.ceiling = SPIKE * min(upper, _WIDEST * middle)
    if history.step < RESUMING:
        history.ceiling = min(history.ceiling, history.resumed_ceiling)
    history.next_ceiling = history.step + min(max(history.step, _FEWEST), _USUAL_UPDATES)


def rates_in(summaries: Iterable[StepSummary]) -> list[float]:
    return [summary.rate for summary in summaries if summary.rate is not None]


def is_rising(history: History) -> bool:
    """The rate, as in a warm-up or a range test."""
    rates = rates_in(latest(history, _USUAL_UPDATES))
    return len(rates) > 1 and rates[-1] > rates[0] and rates == sorted(rates) and len({*rates}) > 2


def is_range_test(history: History) -> bool:
    """The rate only ever rises, and ever faster."""
    rates = rates_in(history.summaries)
    if len(rates) < _FEWEST or rates != sorted(rates) or len({*rates}) < _FEWEST // 2:
        return False
    return rates[-1] >= _RANGE_TEST * rates[len(rates) // 4] or is_rising(history)


def raises_in(summaries: Sequence[StepSummary]) -> list[tuple[int, float, float]]:
    """Each step at which the rate leapt, with the rates before and after."""
    return [
        (after.step, before.rate, after.rate)
        for before, after in pairwise(summaries)
        if before.rate and after.rate and after.rate > _RAISED * before.rate
    ]


def recovery(history: History, since: int, usual: float) -> int | None:
    """How many updates after `since` the loss was back, and stayed. None if it is not."""
    later = [s for s in history.summaries if s.step > since and s.loss is not None]
    for start in range(len(later)):
        window = losses_in(later[start : start + RECENT // 2])
        if window and max(window[0], statistics.median(window)) <= 2 * usual:
            is_back = (level(history, min(RECENT, len(later) - start)) or 0) <= 2 * usual
            return later[start].step - since if is_back else None
    return None


def stretched(rates: Sequence[float], updates: int) -> list[float]:
    """The program's schedule so far, fitted into a copy's updates."""
    if len(rates) > updates:
        return [rates[n * len(rates) // updates] for n in range(updates)]
    return [*rates, *[max(rates[-len(rates) // 2 :])] * (updates - len(rates))]
