"""What is remembered of each optimizer's past."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import OutOfMemoryError, Tensor

from firstfault.frameworks.torch.base import batched, pieces, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.structure import parameters_of
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.record.step import RecordedStep
from firstfault.training.history import Attempt, History
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_ALWAYS_CHECKED = 16  # Updates. Adam's moments and a warm-up are least settled in the first.
_CHECKED_EVERY = 8  # Updates. Checking the weights then costs an eighth of what it would.
# Its square, times the updates between two checks, is far below float32's 3e38.
_LARGEST_BOUND = 1e8
_LARGEST_KNOWN_GOOD = 32 * 2**20  # A quarter of the memory that the tape may add.
_ORDINARY = 3  # Times the lowest gradient norm so far; batches alone differ by about that.
_NUMBERS = (float, int)
_BOUNDED_OPTIMIZERS = ("SGD", "Adam", "AdamW")


class KnownGood(NamedTuple):
    """A small model's weights at a time when its gradient was ordinary."""

    step: int
    gradient_norm: float
    weights: list[Tensor]


@dataclass(eq=False)
class OptimizerHistory(History):
    used_up: object = None  # The one-shot iterator that it took its parameters from.
    epochs_before: Counter[Any] = field(default_factory=Counter)  # Over at its first update.
    baseline: tuple[int, int] | None = None  # When `tolerated` was last brought up to date.
    on_host: bool = False  # Every parameter is an ordinary tensor on the CPU.
    is_wide: bool = False  # All are in float32, or all in float64.
    is_small: bool = False  # Both of those, and few enough to be measured as one.
    # Until this step, an update within these bounds is like the last whose weights were checked.
    bounded_until: int = 0
    bounded_norm: float = 0.0
    bounded_rate: float = 0.0
    known_good: KnownGood | None = None
    next_known_good: float = 0  # The step at which to renew it.
    # The places of the parameters whose update is preceded by a backup.
    fragile: Sequence[int] = ()
    rank_group: tuple[int, ...] | None = None  # The ranks among which its parameters are sharded.
    scheduled_at: sites.Site | None = None  # Only known among ranks.

    def keep_known_good(self, update: Update, parameters: list[Tensor]) -> None:
        """At steps 0, 1, 2, 4 and so on. Fixes for a divergence are tried from there."""
        norm, known_good = update.summary.gradient_norm, self.known_good
        is_plain = all(type(p) in values.PLAIN and values.is_dense(p) for p in parameters)
        if not is_plain or sum(p.nbytes for p in parameters) > _LARGEST_KNOWN_GOOD:
            self.next_known_good = math.inf
            return
        self.next_known_good = max(1, 2 * update.step)
        if norm and norm <= _ORDINARY * (known_good.gradient_norm if known_good else math.inf):
            lowest = min(norm, known_good.gradient_norm) if known_good else norm
            with suppress(OutOfMemoryError):  # Only a fix goes untried for that.
                self.known_good = KnownGood(update.step, lowest, batched.to_host(parameters))


class Update(Attempt):
    history: OptimizerHistory
    backup: Backup | None = None
    by_hand: Callable[[], list[Tensor]] = list  # What it updates, if it has no optimizer.
    # If we have set the optimizer's `found_inf`: the attributes to put back after its step.
    flagged: dict[str, Tensor] | None = None

    def __init__(
        self,
        history: OptimizerHistory,
        site: sites.Site | None,
        recorded: RecordedStep,
        optimizer: Any = None,
        trusted: bool = True,
    ) -> None:
        super().__init__(history, site)
        self.recorded = recorded
        self.optimizer = optimizer
        self.trusted = trusted

    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer) if self.optimizer else self.by_hand()

    @property
    def line_search(self) -> bool | None:  # type: ignore[override]
        group = self.optimizer.param_groups[0] if self.optimizer else {}
        return group["line_search_fn"] is not None if "line_search_fn" in group else None

    def cannot_spoil_weights(self) -> bool:
        """A bounded update in a wide type, like one that was checked a moment ago.

        On the CPU, checking the weights every time would be a large part of the whole cost.
        """
        history, summary = self.history, self.summary
        return (
            self.step < history.bounded_until
            and self.trusted
            and 0 < (summary.gradient_norm or 0) <= history.bounded_norm
            and 0 < (summary.rate or 0) <= history.bounded_rate
        )

    def found_finite(self, weight_norm: float) -> None:
        history, summary = self.history, self.summary
        summary.weight_norm, history.finite_at = weight_norm, self.step
        history.bounded_norm = 4 * (summary.gradient_norm or 0)
        history.bounded_rate = summary.rate or 0
        is_bounded = (
            history.is_wide
            and history.optimizer in _BOUNDED_OPTIMIZERS
            and self.step >= _ALWAYS_CHECKED
            and max(history.bounded_norm, history.bounded_rate) < _LARGEST_BOUND
            and all(group.get("eps") != 0 for group in self.optimizer.param_groups)
        )
        history.bounded_until = self.step + _CHECKED_EVERY if is_bounded else 0

    def note_rate(self) -> None:
        highest = None
        for group in self.optimizer.param_groups:
            rate = group.get("lr")
            if isinstance(rate, _NUMBERS) and (highest is None or rate > highest):
                highest = rate
        self.summary.rate = highest


class Optimizers(IdentityMap[OptimizerHistory]):
    """The history of each optimizer, and the parameters that the program updates by hand."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self._parameters = parameters
        self._of_hand: IdentityMap[OptimizerHistory] = IdentityMap()  # Each model has its own.
        self._by_hand: dict[int, Ref] = {}  # Of the latest of those.

    def add(
        self, optimizer: Any, frame: FrameType | None, given: object = None
    ) -> OptimizerHistory:
        name, now = type(optimizer).__name__, self._parameters.tick()
        used_up = given if isinstance(given, Iterator) else None
        history = OptimizerHistory(name, sites.user_site(frame), now, used_up=used_up)
        return self.put(optimizer, history)

    def unwrapped(self, optimizer: Any) -> Any:
        """Accelerate and Lightning wrap it."""
        while self.get(optimizer) is None and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer

    def on_scheduled(self, optimizer: Any, frame: FrameType) -> None:
        if history := self.get(optimizer):
            history.scheduled_at = sites.user_site(frame)

    def holding(self, parameter: Tensor) -> OptimizerHistory | None:
        owners = (h for o, h in self.items() if any(p is parameter for p in parameters_of(o)))
        return next(owners, None)

    def of_hand_update(self, first: Tensor, others: Callable[[], list[Tensor]]) -> OptimizerHistory:
        history, known = self._of_hand.get(first), self._by_hand.get(id(first))
        if history is None or known is None or known() is not first:
            leaves = [first, *others()]
            new = OptimizerHistory(None, created_as=self._parameters.tick())
            history = next(filter(None, map(self._of_hand.get, leaves)), new)
            for leaf in leaves:
                self._of_hand.put(leaf, history)
            self._by_hand = {id(p): weakref.ref(p) for p in leaves}
        return history

    def by_hand(self) -> list[Tensor]:
        return [p for ref in self._by_hand.values() if (p := ref()) is not None]

    def trained(self) -> list[Tensor]:
        held = [
            parameter for optimizer, _ in self.items() for parameter in parameters_of(optimizer)
        ]
        return list({id(p): p for p in (*held, *self.by_hand())}.values())

    def forget_tensors(self) -> None:
        self._by_hand = {}
        self._of_hand.clear()


class Backup:
    """Weights, and an optimizer's state, as they were before an update that may spoil them."""

    def __init__(self, parameters: Iterable[Tensor], optimizer: Any = None) -> None:
        self._weights = [(p, pieces.on_host(p)) for p in parameters if p.grad is not None]
        self._optimizer = optimizer
        if optimizer is not None:
            self._state = {p: _copied(state, _keep) for p, state in optimizer.state.items()}
            self._groups = [dict(group) for group in optimizer.param_groups]

    def restore(self, fetch: Callable[[Any], Any] | None = None) -> None:
        self.restore_weights()
        if self._optimizer is not None:
            self._optimizer.state.clear()
            fetch = fetch or _put_back
            self._optimizer.state.update({p: _copied(s, fetch) for p, s in self._state.items()})
            for group, saved in zip(self._optimizer.param_groups, self._groups, strict=False):
                group.update(saved)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """For a while. The optimizer then gets its own objects back, as its step may be running."""
        moved, optimizer = [(p, pieces.on_host(p)) for p, _ in self._weights], self._optimizer
        state = dict(optimizer.state) if optimizer else {}
        groups = [(group, dict(group)) for group in optimizer.param_groups] if optimizer else []

        def lend(value: Any) -> Any:
            """Into the memory that it had: the device may have no room for a second state."""
            home = value.home() if type(value) is _HostCopy else None
            if home is None or (home.shape, home.dtype) != (value.values.shape, value.values.dtype):
                return _fetch(value)
            moved.append((home, pieces.on_host(home)))
            home.data.copy_(value.values)
            return home

        try:
            self.restore(lend)
            yield
        finally:
            for parameter, copy in reversed(moved):
                parameter.data.copy_(copy)
            for holder, contents in [(optimizer.state, state), *groups] if optimizer else ():
                holder.clear()
                holder.update(contents)

    def restore_weights(self) -> None:
        for parameter, copy in self._weights:
            parameter.data.copy_(copy)

    def optimizer_state(self) -> dict[Tensor, Any]:
        return {parameter: _copied(state, _fetch) for parameter, state in self._state.items()}


class _HostCopy(NamedTuple):
    values: Tensor
    device: Any
    home: Ref
    kept: Tensor | None  # If it has attributes, as a paged one does, no new tensor can replace it.


def _keep(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return _HostCopy(
        pieces.on_host(value), value.device, weakref.ref(value), value if vars(value) else None
    )


def _put_back(value: Any) -> Any:
    if type(value) is not _HostCopy or value.kept is None:
        return _fetch(value)
    value.kept.data.copy_(value.values)
    return value.kept


def _fetch(value: Any) -> Any:
    return value.values.to(value.device, copy=True) if type(value) is _HostCopy else value


def _copied(state: Any, copy: Callable[[Any], Any]) -> Any:
    """A list holds a history, whose entries are dropped but never changed."""
    if isinstance(state, dict):
        return {key: _copied(value, copy) for key, value in state.items()}
    return list(state) if type(state) is list else copy(state)
