"""What is remembered of each optimizer, and of one attempt at an update."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from paddle import Tensor

from firstfault.frameworks.paddle import private, values
from firstfault.frameworks.paddle.tape import Call
from firstfault.watched import sites
from firstfault.watched.history import History

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.investigation import Diagnosis


@dataclass(eq=False)
class Ledger(History):
    updated_as: int = 0  # The serial number of the last call before the last update,
    earlier_passes: tuple[int, ...] = ()  # and those of the last healthy update's backward calls.
    # The parameters that no update made non-finite, such as a table with forbidden entries.
    tolerated: set[int] = field(default_factory=set)
    baseline: int | None = None  # The last write to a parameter that `tolerated` takes in.
    is_fragile: bool = False  # Its own arithmetic is likely to fail, so a backup is always taken.
    is_small: bool = False  # Enough for a backup before each update.


class Update:
    evaluation = 0  # Of the closure.
    trial: int | None = None  # For its finding, if this update's fault ends a training.
    skipped = False  # By a GradScaler.
    dropped = False  # By us.
    bad: Sequence[Tensor] = ()  # Parameters whose gradients were not finite.
    backup: Backup | None = None
    trial_weight_norm: float | None = None
    passes: Sequence[Call] = ()  # The backward calls that made its gradients.
    is_whole = True  # All of those are on the tape.
    was_scaled = False
    diagnosis: Diagnosis | None = None  # Of a line search's first trial point that overflowed.

    def __init__(self, ledger: Ledger, optimizer: Any, site: sites.Site | None) -> None:
        self.ledger, self.optimizer, self.site = ledger, optimizer, site
        self.step = ledger.step
        self.record: dict[str, Any] = {"step": ledger.step, "loss": None, "gradient_norm": None}
        self.parameters: list[Tensor] = []  # Those that have gradients.
        self.gradients: list[Tensor] = []

    @property
    def place(self) -> str:
        return f" at line {self.site.line}" if self.site else ""

    @property
    def line_search(self) -> bool | None:
        state = vars(self.optimizer)
        return state["line_search_fn"] is not None if "line_search_fn" in state else None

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
