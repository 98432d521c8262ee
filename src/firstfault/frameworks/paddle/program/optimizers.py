"""What is remembered of each optimizer, and of one attempt at an update."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.training.history import Attempt, History
from firstfault.watched import sites


@dataclass(eq=False)
class OptimizerHistory(History):
    updated_as: int = 0  # The serial number of the last call before the last update,
    earlier_passes: tuple[int, ...] = ()  # and those of the last healthy update's backward calls.
    baseline: int | None = None  # The last write to a parameter that `tolerated` takes in.
    is_fragile: bool = False  # Its own arithmetic is likely to fail, so a backup is always taken.
    is_small: bool = False  # Enough for a backup before each update.


class Update(Attempt):
    history: OptimizerHistory
    backup: Backup | None = None
    passes: Sequence[Call] = ()  # The backward calls that made its gradients.
    is_whole = True  # All of those are on the tape.
    was_scaled = False
    has_moved = False  # The optimizer has written to the weights.

    def __init__(self, history: OptimizerHistory, optimizer: Any, site: sites.Site | None) -> None:
        super().__init__(history, site)
        self.optimizer = optimizer
        self.parameters: list[Tensor] = []  # Those that have gradients.
        self.gradients: list[Tensor] = []
        if "line_search_fn" in vars(optimizer):
            self.line_search = optimizer.line_search_fn is not None

    def close(self, recorder: Recorder) -> None:
        self.history.updated_as = recorder.serial
        recorder.step.end(recorder.serial)

    def find_gradients(self) -> None:
        self.parameters, self.gradients = [], []
        for parameter in private.parameters(self.optimizer):
            if not parameter.stop_gradient and (found := private.gradient(parameter)) is not None:
                self.parameters.append(parameter)
                self.gradients.append(found)


class Backup:
    """Weights, and an optimizer's state, as they were before an update that may spoil them."""

    def __init__(self, optimizer: Any) -> None:
        holders = private.state_holders(optimizer)
        self._holders = [(holder, _shallow(holder)) for holder in holders]
        weights = [p for p in private.parameters(optimizer) if not p.stop_gradient]
        # A list is a history, whose entries are dropped but never changed.
        state = [
            v for h in holders if isinstance(h, dict) for v in h.values() if type(v) is not list
        ]
        tensors = [*weights, *(value for value in state if isinstance(value, Tensor))]
        self._copies = [(t, values.copy_of(t)) for t in tensors if private.is_plain(t)]

    @contextmanager
    def as_before(self) -> Iterator[None]:
        with swapped_in(self._copies):
            yield

    def restore(self) -> None:
        _put_back(self._copies)
        for holder, contents in self._holders:
            holder.clear()
            holder.update(_shallow(contents))


@contextmanager
def swapped_in(copies: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Give each live tensor its copy's values, for a while."""
    now = [(live, values.copy_of(live)) for live, _ in copies]
    _put_back(copies)
    try:
        yield
    finally:
        _put_back(now)


def _put_back(copies: Sequence[tuple[Tensor, Tensor]]) -> None:
    for live, kept in copies:
        values.overwrite(live, kept)


def _shallow(holder: Any) -> Any:
    if isinstance(holder, dict):
        return {key: list(value) if type(value) is list else value for key, value in holder.items()}
    return copy.copy(holder)
