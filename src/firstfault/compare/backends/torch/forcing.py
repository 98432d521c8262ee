"""Run chosen operations as the reference does, and the rest as the candidate does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.running import HALVES
from firstfault.compare.backends.torch.tracing import STORED, Function, Site, Tracer, written_by
from firstfault.watched.trees import mapped

_NARROWING: dict[Any, Function] = {Tensor.half: Tensor.float, Tensor.bfloat16: Tensor.float}


@contextmanager
def without_autocast() -> Iterator[None]:
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        yield
        return
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def as_reference(function: Function, args: Any, kwargs: dict[str, Any], to_cpu: bool) -> Any:
    """Call it with float32 for each half-precision type that its arguments name."""
    given = mapped([args, kwargs], lambda d: torch.float32 if d in HALVES else d, torch.dtype)
    if to_cpu:
        given = mapped(given, lambda _: torch.device("cpu"), torch.device)
    with without_autocast():
        return _NARROWING.get(function, function)(*given[0], **given[1])


class Forcing(Tracer):
    """A forced result stays in float32, as after `x.float()`, until an operation refuses to mix."""

    def __init__(
        self,
        forced: Collection[Site],
        originals: Mapping[str, Tensor],
        narrow: torch.dtype | None,  # None where the candidate is another device.
    ) -> None:
        super().__init__()
        self.forced, self.originals, self.narrow = frozenset(forced), originals, narrow
        self.changed: Counter[Site] = Counter()

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.forced:
            return function(*args, **kwargs)
        if written_by(function, args, kwargs):  # The target keeps its type, and its identity.
            return self._mixing(function, args, kwargs, spare=running.tensors_in(args[:1]))
        args, kwargs = mapped([args, kwargs], self._restored, Tensor)
        site = self.site(function)
        if site not in self.forced:
            return self._mixing(function, args, kwargs, spare=[])
        if self.narrow is None:
            on_cpu = mapped([args, kwargs], Tensor.cpu, Tensor)
            result = as_reference(function, on_cpu[0], on_cpu[1], to_cpu=True)
            self.changed[site] += all(t.is_cpu for t in running.tensors_in(result))
            return mapped(result, Tensor.cuda, Tensor)
        args, kwargs = mapped([args, kwargs], widened, Tensor)
        result = as_reference(function, args, kwargs, to_cpu=False)
        self.changed[site] += all(t.dtype not in HALVES for t in running.tensors_in(result))
        return result

    def _restored(self, tensor: Tensor) -> Tensor:
        name = self.stored.get(id(tensor), "")
        if Site(STORED, name) not in self.forced or name not in self.originals:
            return tensor
        self.changed[Site(STORED, name)] += 1
        original = self.originals[name].detach().to(tensor.device, copy=True)
        if tensor.requires_grad and torch.is_grad_enabled():
            return original + (tensor - tensor.detach()).nan_to_num()
        return original

    def _mixing(self, function: Function, args: Any, kwargs: Any, spare: list[Tensor]) -> Any:
        try:
            return function(*args, **kwargs)
        except (RuntimeError, ValueError):
            types = {tensor.dtype for tensor in running.tensors_in([args, kwargs])}
            if not {self.narrow, torch.float32} <= types:
                raise
        common = spare[0].dtype if spare and spare[0].is_floating_point() else self.narrow
        given = mapped(
            [args, kwargs], lambda t: t.to(common) if t.is_floating_point() else t, Tensor
        )
        return function(*given[0], **given[1])
