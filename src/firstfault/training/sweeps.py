"""Tell a run's trainings apart, as the trials of a sweep or the folds of a cross-validation."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress

from firstfault.training.history import History
from firstfault.watched import events, sites
from firstfault.watched.process import Process


class Sweep:
    """A trial begins at the first update of a new optimizer, on fresh or reloaded weights."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._began_as: int | None = None  # On the adapter's clock.
        self._members: weakref.WeakSet[History] = weakref.WeakSet()
        self._has_told = False
        self.trial = 0
        self.rank = os.environ.get("RANK") or os.environ.get("PADDLE_TRAINER_ID") or "0"
        process.on_fork.append(self._after_fork)

    def tally(self, subject: str) -> int:
        """Over the run's processes. Ranks do everything together, so each counts for itself."""
        return self._process.channel.tally(f"{subject}/{self.rank}")

    def join(self, history: History, now: int, *, carries_on: bool) -> None:
        """At an optimizer's first update. It `carries_on` if it takes over trained weights."""
        named = _named_by_library()
        if self._began_as is None or (self._is_new(history) and not carries_on):
            self._began_as, self._members = now, weakref.WeakSet()
            self.trial = self.tally("trials") - 1
        history.trial = self.trial = self.trial if named is None else named
        self._members.add(history)
        if (self.trial or named is not None) and not self._has_told:
            self._has_told = True
            self._process.channel.send(events.InSweep())

    def _is_new(self, history: History) -> bool:
        """Optimizers that were made together belong together, unless each gets its own turn."""
        lines = (history.created_at, history.updated_at)
        return history.created_as > (self._began_as or 0) or any(
            other.step > 1 and (other.created_at, other.updated_at) == lines
            for other in self._members
        )

    def _after_fork(self) -> None:
        self._began_as = None


def _named_by_library() -> int | None:
    """The number under which Optuna or Hydra logs the trial that is running."""
    if optuna := sys.modules.get("optuna.trial"):
        for frame in sites.frames_from(sys._getframe()):
            if sites.is_users(frame) or frame.f_globals.get("__package__") == "optuna.study":
                for value in sites.variables_of(frame).values():
                    if type(value) is optuna.Trial:
                        return int(value.number)
    if hydra := sys.modules.get("hydra.core.hydra_config"):
        with suppress(Exception):  # Outside a multirun it has no number, and raises.
            return int(hydra.HydraConfig.get().job.num)
    return None
