"""What is remembered of each optimizer's past."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from firstfault.frameworks.torch import values
from firstfault.watched import sites
from firstfault.watched.history import History

if TYPE_CHECKING:
    from firstfault.frameworks.torch.investigation import Diagnosis

_ALWAYS_CHECKED = 16
_CHECKED_EVERY = 8
_TAME = 1e8
_LARGEST_CALM = 32 * 2**20
_ORDINARY = 3
_NUMBERS = (float, int)
_BOUNDED = ("SGD", "Adam", "AdamW")


class Calm(NamedTuple):
    """A small model's weights at a time when its gradient was ordinary."""

    step: int
    gradient_norm: float
    weights: list[Tensor]


@dataclass(eq=False)
class Ledger(History):
    used_up: object = None  # The one-shot iterator that it took its parameters from.
    # Parameters that no update made non-finite, each with `finite_at` as it was then.
    tolerated: dict[int, int | None] = field(default_factory=dict)
    epochs_before: Counter[Any] = field(default_factory=Counter)  # Over at its first update.
    baseline: tuple[int, int] | None = None  # When `tolerated` was last brought up to date.
    on_host: bool = False  # Every parameter is an ordinary tensor on the CPU.
    is_wide: bool = False  # All are in float32, or all in float64.
    is_small: bool = False  # Both of those, and few enough to be measured as one.
    # Until this step, an update within these bounds is like the last whose weights were checked.
    tame_until: int = 0
    tame_norm: float = 0.0
    tame_rate: float = 0.0
    calm: Calm | None = None
    next_calm: float = 0  # The step at which to renew it.
    # The places of the parameters whose update is preceded by a backup.
    fragile: Sequence[int] = ()
    party: tuple[int, ...] | None = None  # The ranks among which its parameters are sharded.
    scheduled_at: sites.Site | None = None  # Only known among ranks.

    def keep_calm(self, update: Update, parameters: list[Tensor]) -> None:
        """At steps 0, 1, 2, 4 and so on. Remedies for a divergence are tried from there."""
        norm, calm = update.record.get("gradient_norm"), self.calm
        is_plain = all(type(p) in values.PLAIN and values.is_dense(p) for p in parameters)
        if not is_plain or sum(p.nbytes for p in parameters) > _LARGEST_CALM:
            self.next_calm = math.inf
            return
        self.next_calm = max(1, 2 * update.step)
        if norm and norm <= _ORDINARY * (calm.gradient_norm if calm else math.inf):
            lowest = min(norm, calm.gradient_norm) if calm else norm
            self.calm = Calm(update.step, lowest, [p.detach().clone() for p in parameters])

    def tolerate(self, parameters: Iterable[Tensor]) -> None:
        self.tolerated = {id(p): self.last_finite(p) for p in parameters}

    def last_finite(self, parameter: Tensor) -> int | None:
        return self.tolerated.get(id(parameter), self.finite_at)


@dataclass
class Lateness:
    """Of an update whose gradients are judged after the program has gone on."""

    epoch: int | None
    later: int = 0  # The updates that were asked for meanwhile.


class Update:
    """One attempt at an update."""

    has_closure = False
    evaluation = 0  # Of the closure.
    skipped = False  # By a GradScaler.
    dropped = False  # By us.
    retried = False  # Dropped, to be made again.
    bad: Sequence[Tensor] = ()  # Parameters whose gradients were not finite.
    backup: Backup | None = None
    diagnosis: Diagnosis | None = None
    trial_weight_norm: float | None = None
    late: Lateness | None = None
    trial: int | None = None  # For its finding, if this update's fault ends a training.
    # If we have set the optimizer's `found_inf`: the attributes to put back after its step.
    flagged: dict[str, Tensor] | None = None

    def __init__(
        self, ledger: Ledger, site: sites.Site | None, optimizer: Any = None, trusted: bool = True
    ) -> None:
        self.ledger = ledger
        self.site = site
        self.optimizer = optimizer
        self.trusted = trusted  # PyTorch's own step, which is known to write a bad gradient.
        self.step = ledger.step
        self.record: dict[str, Any] = {}

    @property
    def place(self) -> str:
        return f" at line {self.site.line}" if self.site else ""

    @property
    def line_search(self) -> bool | None:
        group = self.optimizer.param_groups[0] if self.optimizer else {}
        return group["line_search_fn"] is not None if "line_search_fn" in group else None

    def cannot_spoil_weights(self) -> bool:
        """A tame update in a wide type, like one that was checked a moment ago.

        On the CPU, checking the weights every time would be a large part of the whole cost.
        """
        ledger, record = self.ledger, self.record
        return (
            self.step < ledger.tame_until
            and self.trusted
            and 0 < (record.get("gradient_norm") or 0) <= ledger.tame_norm
            and 0 < (record.get("rate") or 0) <= ledger.tame_rate
        )

    def found_finite(self, weight_norm: float) -> None:
        ledger, record = self.ledger, self.record
        record["weight_norm"], ledger.finite_at = weight_norm, self.step
        ledger.tame_norm = 4 * (record.get("gradient_norm") or 0)
        ledger.tame_rate = record.get("rate") or 0
        is_tame = (
            ledger.is_wide
            and ledger.optimizer in _BOUNDED
            and self.step >= _ALWAYS_CHECKED
            and max(ledger.tame_norm, ledger.tame_rate) < _TAME
            and all(group.get("eps") != 0 for group in self.optimizer.param_groups)
        )
        ledger.tame_until = self.step + _CHECKED_EVERY if is_tame else 0

    def note_rate(self) -> None:
        highest = None
        for group in self.optimizer.param_groups:
            rate = group.get("lr")
            if isinstance(rate, _NUMBERS) and (highest is None or rate > highest):
                highest = rate
        self.record["rate"] = highest


class Backup:
    """Weights, and an optimizer's state, as they were before an update that may spoil them."""

    def __init__(self, parameters: Iterable[Tensor], optimizer: Any = None) -> None:
        self._weights = [(p, _on_host(p)) for p in parameters if p.grad is not None]
        self._optimizer = optimizer
        if optimizer is not None:
            self._state = {p: _copied(state, _keep) for p, state in optimizer.state.items()}
            self._groups = [dict(group) for group in optimizer.param_groups]

    def restore(self) -> None:
        self.restore_weights()
        if self._optimizer is not None:
            self._optimizer.state.clear()
            self._optimizer.state.update(self.optimizer_state())
            for group, saved in zip(self._optimizer.param_groups, self._groups, strict=False):
                group.update(saved)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """For a while. The optimizer then gets its own objects back, as its step may be running."""
        moved, optimizer = [(p, _on_host(p)) for p, _ in self._weights], self._optimizer
        state = dict(optimizer.state) if optimizer else {}
        groups = [(group, dict(group)) for group in optimizer.param_groups] if optimizer else []
        self.restore()
        try:
            yield
        finally:
            for parameter, copy in moved:
                parameter.data.copy_(copy)
            for holder, contents in [(optimizer.state, state), *groups] if optimizer else ():
                holder.clear()
                holder.update(contents)

    def restore_weights(self) -> None:
        for parameter, copy in self._weights:
            parameter.data.copy_(copy)

    def optimizer_state(self) -> dict[Tensor, Any]:
        return {parameter: _copied(state, _fetch) for parameter, state in self._state.items()}


class _Kept(NamedTuple):
    values: Tensor
    device: Any


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _keep(value: Any) -> Any:
    return _Kept(_on_host(value), value.device) if isinstance(value, Tensor) else value


def _fetch(value: Any) -> Any:
    return value.values.to(value.device, copy=True) if type(value) is _Kept else value


def _copied(state: Any, copy: Callable[[Any], Any]) -> Any:
    """A list holds a history, whose entries are dropped but never changed."""
    if isinstance(state, dict):
        return {key: _copied(value, copy) for key, value in state.items()}
    return list(state) if type(state) is list else copy(state)
