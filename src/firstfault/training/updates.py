"""The way of an update through the core. An adapter measures it, and calls these in their order."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Generic

from firstfault.training.adapter import Adapter, U, Weights
from firstfault.training.fault_policy import FaultPolicy
from firstfault.training.fingerprints import Fingerprinter, Source
from firstfault.training.history import Reading
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run
from firstfault.training.saving import Checkpoints
from firstfault.training.unconfirmed import UnconfirmedNans
from firstfault.watched import file_events
from firstfault.watched.identity import IdentityMap

__tracebackhide__ = True  # For pytest.


class Updates(Generic[U]):
    def __init__(
        self,
        run: Run,
        adapter: Adapter[U],
        weights: Weights,
        ruins: Ruins,
        checkpoints: Checkpoints,
        source: Source | None = None,
    ) -> None:
        self._run = run
        self._adapter = adapter
        self._weights = weights
        self._ruins, self._checkpoints = ruins, checkpoints
        self._trained_since: IdentityMap[int] = IdentityMap()
        self._fingerprinter = source and Fingerprinter(run, source)
        self.policy = FaultPolicy(run, adapter, ruins, checkpoints)
        self.nans = UnconfirmedNans(run, adapter, weights, self.policy)

    def begin(self, update: U) -> None:
        history = update.history
        self._run.begin_update(update)
        if not update.step:
            self._before_first(update)
        elif history.ruined:
            self._ruins.refresh(history.trial)
        if self._checkpoints.draft:
            self._checkpoints.before_update()
        if self._fingerprinter:
            self._fingerprinter.before_update(update)

    def advance(self, update: U) -> None:
        """The weights are as it leaves them."""
        if self._fingerprinter:
            self._fingerprinter.after_update(update)
        self._run.advance(update.history)

    def judge_gradients(self, update: U, reading: Reading, *, is_last_chance: bool = False) -> None:
        """Returns with the update dropped, with its gradients repaired, or to let it go ahead.

        At the `is_last_chance`, an optimizer that might have cleaned them has failed to.
        """
        update.skipped = reading.skipped
        if reading.skipped:
            update.summary.gradient_norm = None  # Scaled, and so of no use in a history.
        if reading.skipped or not reading.bad:
            self.nans.before_update(update, reading)
            return
        if update.diagnosis is None:
            update.bad = reading.bad
        # A line search may try a point that overflows, and step back from it.
        is_trial = update.evaluation and update.line_search
        if is_last_chance or update.history.ruined or (update.trusted and not is_trial):
            self.policy.on_bad_gradients(update, has_moved=bool(update.evaluation))
            return
        update.backup = update.backup or self._adapter.back_up(update)  # The weights will tell.
        if update.evaluation and update.diagnosis is None:
            update.diagnosis = self.nans.diagnose_trial(update)

    def judge_weights(self, update: U, spoiled: Sequence[Any], *, may_stop: bool = True) -> None:
        """After an update that left these weights with non-finite values."""
        if update.bad:
            self.policy.on_bad_gradients(update, has_moved=True)
            return
        kinds_in = self._weights.kinds_in
        has_nan = any("nan" in kinds_in(weight) for weight in spoiled)
        if not self.policy.on_spoiled_weights(update, spoiled, has_nan=has_nan, may_stop=may_stop):
            update.history.tolerate(filter(kinds_in, self._adapter.weights(update) or spoiled))

    def look_for_recovery(self, update: U, *, is_sharded: bool = False) -> bool:
        """After each update. Returns whether its weights were ruined, or had just been put back."""
        if not (self._ruins.ever and update.history in self._ruins):
            return False
        was_clean = not (update.bad or update.skipped or update.dropped)
        if was_clean or not is_sharded:  # One rank's shard may be finite, and all must think alike.
            weights = self._adapter.weights(update)
            self._ruins.after_update(update.history, weights, was_clean=was_clean)
        return True

    def end_step(self) -> None:
        with file_events.Ours():
            self._run.metrics.after_update()
        if self._checkpoints.every:
            self._checkpoints.after_update()

    def end_epoch(self) -> None:
        with file_events.Ours():
            self._run.metrics.end_epoch()
        self._checkpoints.after_epoch()

    def forget_tensors(self) -> None:
        self._trained_since.clear()
        self._ruins.forget_tensors()
        self.nans.forget_tensors()
        if self._fingerprinter:
            self._fingerprinter.forget_tensors()

    def finish(self) -> None:
        run = self._run
        self.nans.finish()
        self._ruins.finish()
        run.reporter.finish()
        if not (run.reporter.stopped or run.process.failed):
            run.epochs.settle()
        run.metrics.flush(showing=True, is_last=True)
        if self._fingerprinter:
            self._fingerprinter.finish()
        self._checkpoints.finish()

    def _before_first(self, update: U) -> None:
        history, weights, now = update.history, self._adapter.weights(update), self._weights.now()
        history.updated_at, carries_on = update.site, False
        for weight in weights:  # Does a new optimizer take them over as another has left them?
            since = self._trained_since.get(weight)
            carries_on |= since is not None and not self._weights.was_set_since(weight, since)
            self._trained_since.put(weight, now)
        self._run.sweep.join(history, now, carries_on=carries_on)
        with self._weights.unrecorded():
            first = next(filter(self._weights.is_trained, weights), None)
            if first is not None:
                history.start = (weakref.ref(first), self._weights.norm(first))
