"""What a loss curve shows where no cause was proved. A symptom alone is only a note."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from firstfault.findings import Severity
from firstfault.observations.learning import Divergence, Flat, Spike
from firstfault.rules.learning.curves import judge_divergence, judge_flat, judge_spike
from firstfault.training.audits import Audits, Check, Step
from firstfault.training.checks.schedules import Schedules
from firstfault.training.history import History
from firstfault.training.learning import trends
from firstfault.watched import sites

_DIVERGENCE, _SPIKE, _FLAT = "learning/diverged", "learning/spike", "learning/flat"
_DIVERGED = 1000.0  # Times the first loss. A critic's grows a hundredfold as rewards come in.
_TOWERING = 1000.0  # Times the usual loss. Targets with a heavy tail give up to some hundreds.
_FLAT_UPDATES = 64  # Most models have left chance by then, and most warm-ups have begun to tell.
_NEAR_CHANCE = (0.6, 3.0)  # Chance is of a few batches, and so rough. Above, the loss may be a sum.
_STILL = 1e-4  # Of the weights' norm. On a plateau it changes by 1e-3 or more.
_THROWN = 3.0  # Times that norm, within the first updates.


@dataclass
class _Curve:
    """Of one optimizer."""

    history: History
    first: float
    lowest: float
    takes_turns: bool  # As a GAN's optimizers do, whose losses say nothing alone.
    early_norms: Sequence[float] = ()  # Of the weights, after the first updates.
    chance: float | None = None  # Only on a symptom.
    pending: Spike | None = None  # What follows it has yet to be seen.
    spike: Spike | None = None


class Curves(Check[Any]):
    rules = (_DIVERGENCE, _SPIKE, _FLAT)

    def __init__(self, audit: Audits[Any], schedules: Schedules) -> None:
        super().__init__(audit)
        self._schedules = schedules
        self._curve: _Curve | None = None

    def chance(self, history: History) -> float | None:
        """What a constant would score. Asked at an update: at exit, Paddle's kernels are gone."""
        return None

    def before_update(self, step: Step[Any]) -> None:
        history, level, curve = step.history, trends.level(step.history) or 0.0, self._curve
        if curve is None or history is not curve.history:
            curve = self._curve = _Curve(history, level, level, takes_turns=history.step > 0)
        elif history.step <= trends.RECENT:
            curve.first = max(curve.first, level)
            curve.early_norms = _norms(history)
        curve.lowest = min(curve.lowest, level)
        if curve.chance is None and _odd_weights(curve):
            curve.chance = self.chance(history) or 0.0
        if spike := curve.pending:
            if (wait := spike.step + trends.AFTERMATH - history.step) > 0:
                self.audit.schedule.appoint(wait - 1)
            else:
                self._weigh(curve, spike)
        if curve.spike and curve.spike.recovered_in is None:
            curve.spike = _followed(history, curve.spike)

    def on_spike(self, history: History, loss: float) -> None:
        """Before the update of a step whose loss is above the ceiling."""
        curve, usual = self._curve, trends.level(history, 2 * trends.RECENT)
        if not (curve and curve.history is history and history.has_targets and usual):
            return
        if curve.spike or curve.pending or history.resumed_ceiling < math.inf:
            return
        schedule = self._schedules.of(history)
        leaps = trends.raises_in(list(history.summaries))
        if len(leaps) > 1 or (schedule and schedule.kind in trends.CYCLES):
            return
        leap = next((leap for leap in leaps if leap[0] >= history.step - trends.AFTERMATH), None)
        if leap or loss >= curve.first:  # A converged model has many spikes, all far below that.
            at = sites.location_of(history.updated_at)
            curve.pending = Spike(
                step=history.step, usual=usual, peak=loss, leap=leap, update_at=at
            )
            self.audit.schedule.appoint(trends.AFTERMATH)

    def finish(self) -> None:
        curve = self._curve
        if curve is None or curve.takes_turns or curve.lowest <= 0 or curve.history.trial:
            return
        history, known = curve.history, self.run.reporter.published.values()
        self.audit.checked(*(self.rules if history.has_targets else [_DIVERGENCE]))
        is_explained = history.ruined or any(f.severity is not Severity.NOTE for f in known)
        if is_explained or trends.is_range_test(history):
            return
        if curve.pending:
            self._weigh(curve, curve.pending)
        if divergence := _divergence(curve):
            self.audit.say(judge_divergence(divergence))
        elif flat := _flat(curve):
            self.audit.say(judge_flat(flat))
        elif curve.spike:
            spike = _followed(history, curve.spike, is_over=True)
            if spike.recovered_in is None or spike.peak >= curve.first:
                self.audit.say(judge_spike(spike))

    def _weigh(self, curve: _Curve, spike: Spike) -> None:
        """Keep a spike that towers, or that lasts."""
        history, curve.pending = curve.history, None
        after = trends.losses_in(s for s in history.summaries if s.step >= spike.step)
        spike = replace(spike, peak=max(after, default=spike.peak))
        height = statistics.median(after[: trends.RECENT]) if len(after) >= trends.RECENT else 0
        lasts = height >= max(trends.SPIKE * spike.usual, 0 if spike.leap else curve.first)
        if lasts or spike.peak >= _TOWERING * spike.usual:
            curve.spike = _followed(history, spike)


def _odd_weights(curve: _Curve) -> tuple[float, float | None] | None:
    """The change of their norm, and its early growth. A plateau shows nothing odd in these."""
    history, early = curve.history, curve.early_norms
    if not (history.has_targets and history.step >= _FLAT_UPDATES and history.first_weight_norm):
        return None
    if not (early and (late := _norms(history))):
        return None
    change = max(abs(norm / early[0] - 1) for norm in late)
    if (growth := max(early) / history.first_weight_norm) >= _THROWN:
        return change, growth
    return (change, None) if change < _STILL else None


def _flat(curve: _Curve) -> Flat | None:
    history, weights = curve.history, _odd_weights(curve)
    level, chance = trends.level(history) or 0, curve.chance
    if not (weights and chance and _NEAR_CHANCE[0] <= level / chance <= _NEAR_CHANCE[1]):
        return None
    if history.had_a_copy or trends.is_rising(history):
        return None
    return Flat(
        step=history.step,
        level=level,
        chance=chance,
        optimizer=history.optimizer or "The optimizer",
        rate=max(trends.rates_in(history.summaries), default=None),
        change=weights[0],
        growth=weights[1],
        created_at=sites.location_of(history.created_at),
        update_at=sites.location_of(history.updated_at),
    )


def _norms(history: History) -> list[float]:
    return [summary.weight_norm for summary in history.summaries if summary.weight_norm]


def _followed(history: History, spike: Spike, *, is_over: bool = False) -> Spike:
    if spike.recovered_in is not None:
        return spike
    return replace(
        spike,
        recovered_in=trends.recovery(history, spike.step, spike.usual),
        level=trends.level(history),
        since=history.step - spike.step - is_over,
    )


def _divergence(curve: _Curve) -> Divergence | None:
    history = curve.history
    level = trends.level(history) or 0.0
    if min(level, trends.level(history, 1) or 0.0) < _DIVERGED * curve.first:
        return None
    summaries = list(history.summaries)
    low = [s.step for s in summaries if (s.loss or 0) <= trends.SPIKE * curve.first]
    return Divergence(
        first=curve.first,
        lowest=curve.lowest,
        last=level,
        step=low[-1] + 1 if low else None,
        leap=next(reversed(trends.raises_in(summaries)), None),
        update_at=sites.location_of(history.updated_at),
    )
