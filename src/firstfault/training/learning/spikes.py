"""What is made of a training's spikes, once an adapter has crossed batches with weights."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from firstfault.findings import Finding, Location
from firstfault.observations.learning import BadBatch, Restart
from firstfault.observations.summary import StepSummary
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.audits import Audits
from firstfault.training.history import History
from firstfault.training.learning import trends
from firstfault.watched import sites
from firstfault.watched.origins import Origins

_REPRODUCED = 2.0  # Dropout draws anew, so the loss is only about the same.
_GAP = 8.0  # Times as far from the median as any other sample. A heavy tail has no such gap.
_ABSURD = 30.0  # The same, for a value that is wrong even if the run gets over it.
_MOST_OUTLIERS = 1 / 3  # Of the samples seen: a whole batch, beside the earlier ones.
_TRAINED = 0.5  # Of chance. Weights that score worse have nothing to lose.
_LONG_SETBACK, _HIGH_PEAK = 16, 10.0  # Updates, and times the loss. Less is any optimizer's start.
_FREE_SPIKES = 8  # That show nothing. Later ones are looked at ever more rarely, or if higher.


class Outlier(NamedTuple):
    """The batch is to blame."""

    seen: BadBatch
    gap: float


@dataclass
class Jump:
    """The state is to blame."""

    step: int  # Of the last weights that are known to be good.


class Crossed(NamedTuple):
    """The same batches, with the weights from before a jump and from after it."""

    before: float
    after: float
    chance: float
    usual: float  # `before`, in the units of the program's loss.


class Training(ABC):
    """How one optimizer began, and its spikes so far."""

    def __init__(self, audit: Audits[Any], history: History, *, began_empty: bool) -> None:
        self.history = history
        self._audit = audit
        self._began_empty = began_empty
        self.carries_on = False  # With the very weights that an earlier optimizer trained.
        self.earlier_rate: float | None = None  # The last one, of a model of the same shapes.
        self.scheduled_at: Location | None = None
        self.schedule_kind = ""
        self.outlier: Outlier | None = None
        self.jump: Jump | None = None
        self._until_jump: list[StepSummary] = []  # The history soon forgets them.
        self._spikes, self._highest_in_vain = 0, 0.0
        self._is_outlier_said = False

    @property
    @abstractmethod
    def loaded_at(self) -> Location | None:
        """Where most of its weights were loaded from a checkpoint."""

    @abstractmethod
    def origins(self) -> Origins: ...

    @property
    def is_resumed(self) -> bool:
        return self.carries_on or self.loaded_at is not None

    @property
    def created_at(self) -> Location | None:
        return sites.location_of(self.history.created_at)

    def is_swept(self) -> bool:
        """Whether the source has its rate as one of several that are tried."""
        from firstfault.training.learning import lines

        origins = self.origins()
        return lines.is_swept(origins, lines.rate_trail(origins, self.history.created_at))

    def on_spike(self, loss: float, cross: Callable[[], Outlier | Jump | None]) -> Finding | None:
        """Returns the finding if the batch is to blame, and the update is to be dropped."""
        from firstfault.rules.learning.spikes import judge_batch

        run, height = self._audit.run, loss / self.history.ceiling
        drops = run.intervenes and run.rank is None
        if self.jump or (self.outlier and not drops and self.outlier.gap >= _ABSURD):
            return None
        self._spikes += 1
        if not (is_sampled(self._spikes, _FREE_SPIKES) or height > 2 * self._highest_in_vain):
            return None
        found = cross()
        if isinstance(found, Jump):
            self.jump, self._until_jump = found, list(self.history.summaries)
        elif found and drops and found.gap >= _ABSURD:
            self._spikes -= 1
            return judge_batch(replace(found.seen, is_dropped=True))
        elif found and (self.outlier is None or found.gap >= _ABSURD):
            self.outlier = found
            self._audit.schedule.appoint(trends.AFTERMATH)
            return None
        self._highest_in_vain = max(self._highest_in_vain, height)
        return None

    def follow_outlier(self, *, is_over: bool) -> bool:
        """At an audited update. True once a finding has blamed the batch."""
        if self.outlier is None or self.outlier.seen.recovered_in is not None:
            return self._is_outlier_said
        from firstfault.rules.learning.spikes import judge_batch

        history, (seen, gap) = self.history, self.outlier
        since = history.step - seen.step
        if since < trends.AFTERMATH and not is_over:
            self._audit.schedule.appoint(trends.AFTERMATH - since - 1)
            return self._is_outlier_said
        back = trends.recovery(history, seen.step, seen.usual)
        seen = replace(seen, recovered_in=back, level=trends.level(history), since=since - is_over)
        self.outlier, finding = Outlier(seen, gap), judge_batch(seen)
        if self._is_outlier_said:
            self._audit.run.reporter.amend(finding)
        elif gap >= _ABSURD or (since >= trends.RECENT and (back or math.inf) >= trends.RECENT):
            self._is_outlier_said = history.is_diagnosed = True
            self._audit.say(finding)
        else:
            self.outlier = None
        return self._is_outlier_said

    def restart(self, cross: Callable[[], Crossed], *, is_over: bool) -> Restart | None:
        """Of the jump. None where the rate was raised on purpose, or nothing was started again."""
        from firstfault.training.learning import lines

        assert self.jump
        history, since = self.history, self.jump.step
        summaries = list({s.step: s for s in (*self._until_jump, *history.summaries)}.values())
        leaps = trends.raises_in(summaries)
        start = leaps[0][0] if leaps and since else since
        rates = trends.rates_in(s for s in summaries if s.step >= since)
        is_new = not since and self._began_empty
        earlier_rate = leaps[0][1] if leaps and not is_new else self.earlier_rate
        is_raised = bool(rates and earlier_rate and max(rates) > trends.JUMP * earlier_rate)
        is_cycle = len(leaps) > 1 or (
            self.schedule_kind in trends.CYCLES and (since or not self.loaded_at)
        )
        if not (rates and (is_new or is_raised)) or is_cycle or trends.is_range_test(history):
            return None
        before, after, chance, usual = cross()
        if before > _TRAINED * chance or after < trends.JUMP * before:
            return None
        later = [s for s in summaries if s.step > since and s.loss is not None]
        peak = max(later, key=lambda summary: summary.loss or 0)
        recovered_in = trends.recovery(history, peak.step, usual)
        recovered_in = recovered_in and recovered_in + peak.step - start
        is_long = (recovered_in or 0) >= _LONG_SETBACK and (peak.loss or 0) >= _HIGH_PEAK * usual
        is_resumed = bool(self.loaded_at and not since and not self.carries_on)
        is_harmful = (recovered_in is None and history.step - start >= trends.RECENT // 2) or (
            is_resumed and is_long
        )
        if not (is_resumed or (is_over and is_harmful)):
            return None
        return Restart(
            step=start,
            optimizer=history.optimizer or "",
            usual=usual,
            peak=peak.loss or math.nan,
            before=before,
            after=after,
            rate=max(rates),
            earlier_rate=earlier_rate,
            is_new=is_new,
            loaded_at=None if since else self.loaded_at,
            created_at=self.created_at,
            scheduled_at=self.scheduled_at
            or (None if is_new else lines.rate_assignment(self.origins())),
            is_harmful=is_harmful,
            recovered_in=recovered_in,
            level=trends.level(history),
            since=history.step - start,
            dialect=self._audit.framework.dialect,
        )


def is_reproduced(loss: float, again: float) -> bool:
    return loss / _REPRODUCED <= again <= loss * _REPRODUCED


def usual_distance(distances: Sequence[float]) -> float | None:
    """That of the farthest sample below the last wide gap. None if there is no such gap."""
    ranked = sorted(distances, reverse=True)[: int(_MOST_OUTLIERS * len(distances)) + 1]
    below = (low for high, low in pairwise(ranked) if high >= _GAP * low > 0)
    return min(below, default=None)
