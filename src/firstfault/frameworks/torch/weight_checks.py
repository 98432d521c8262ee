"""Check the weights after an update: an optimizer's own arithmetic can spoil them."""

from __future__ import annotations

import copy
import math
import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from firstfault.frameworks.torch import measuring, private, values
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.recorder import parameters_of

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.


class WeightCheck(NamedTuple):
    update: Update
    parameters: list[Tensor]  # Those that are still alive.
    ids: list[int]  # Of all that moved, in the order of `norms`.
    norms: list[Tensor]


class _Unread:
    """A check that keeps nothing alive: the program may drop its optimizer to make room."""

    def __init__(self, check: WeightCheck) -> None:
        self._optimizer = weakref.ref(check.update.optimizer)
        self._parameters = [*map(weakref.ref, check.parameters)]
        self._rest = check._replace(update=copy.copy(check.update), parameters=[])
        self._rest.update.optimizer = None

    def what_is_left(self) -> WeightCheck:
        self._rest.update.optimizer = self._optimizer()
        alive = [parameter for ref in self._parameters if (parameter := ref()) is not None]
        return self._rest._replace(parameters=alive)


class WeightChecks:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.unread: _Unread | None = None  # Read with the next gradients, to wait only once.

    def take(self) -> WeightCheck | None:
        unread, self.unread = self.unread, None
        return unread.what_is_left() if unread else None

    def forget_tensors(self) -> None:
        self.unread = None

    def after(self, update: Update) -> None:
        ledger = update.ledger
        with private.without_torch_function(), torch.no_grad():
            moved = [p for p in parameters_of(update.optimizer) if p.grad is not None]
            if ledger.tolerated:
                moved = [p for p in moved if id(p) not in ledger.tolerated]
            norm = measuring.host_norm(ledger, moved) if ledger.on_host else math.nan
        if norm < math.inf:
            update.found_finite(norm)
            return
        with self._watcher.aside():
            with private.without_torch_function():
                check = WeightCheck(update, moved, [*map(id, moved)], values.start_norms(moved))
            on_host = not self._watcher.like_cuda and all(norm.is_cpu for norm in check.norms)
            if on_host or update.backup:
                self.judge(check, values.read(check.norms, together=not on_host), stopping=True)
            else:
                self.settle(stopping=True)  # Only if an optimizer stepped inside another's closure.
                self.unread = _Unread(check)

    def settle(self, *, stopping: bool) -> None:
        if unread := self.take():
            with self._watcher.aside():
                self.judge(unread, values.read(unread.norms), stopping)

    def judge(self, check: WeightCheck, norms: list[float], stopping: bool) -> None:
        update, watcher = check.update, self._watcher
        norm = update.record["weight_norm"] = math.hypot(*norms)
        spoiled = [] if math.isfinite(norm) else list(filter(values.kinds_in, check.parameters))
        if not (spoiled or math.isfinite(norm)) and len(check.parameters) < len(check.ids):
            watcher.process.gap("the last update of a model that the program then dropped")
            return
        if not spoiled:
            update.ledger.finite_at = update.step
            if watcher.peers:
                watcher.peers.replicas.after_update(update, check.ids, norms)
            if not math.isfinite(norm):
                update.record["weight_norm"] = values.exact_norm(check.parameters)
            return
        if update.bad:
            watcher.policy.on_bad_gradients(watcher.local.recorder, update, has_moved=True)
        else:
            may_stop = stopping and update.optimizer is not None
            watcher.policy.on_spoiled_weights(watcher.local.recorder, update, spoiled, may_stop)
