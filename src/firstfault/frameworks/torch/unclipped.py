"""Note what each call that clips gradients does to them, for metrics.csv."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.measuring import gradients_of
from firstfault.frameworks.torch.patching import replacing
from firstfault.watched.unclipped import Call, Chain, Clippings

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.


class Clipping:
    """One call. Made before it, and told of its result."""

    def __init__(self, watcher: Watcher, parameters: Any, limit: object) -> None:
        """`limit` is the largest norm, if it clips by norm."""
        self._watcher, self._limit = watcher, limit
        self._graded: list[Tensor] = []
        self._chains: list[Chain] = []
        self._measured: list[Call] | None = None
        recorder = watcher.local.recorder
        if not watcher.active or (recorder.tracer and recorder.tracer.sandbox):
            return
        with private.without_torch_function():
            if recorder.stands_aside():
                return
            given = [parameters] if isinstance(parameters, Tensor) else parameters
            given = given if isinstance(given, Iterable) else ()
            graded = [
                p for p in given if isinstance(p, Tensor) and p.is_leaf and p.grad is not None
            ]
            # Of shards, the call's norm is the whole's, which cannot be read without the others.
            if type(limit) not in (int, float) or any(type(p) not in values.PLAIN for p in graded):
                with watcher.aside():
                    norms = values.start_norms(gradients_of(graded))
                    self._measured = list(map(self._call, norms))
                graded = graded if len(norms) == len(graded) else []
            self._graded, self._chains = graded, clippings_of(watcher).so_far(graded)

    def end(self, norm: Any) -> None:
        if self._graded:
            with private.without_torch_function():
                calls = self._measured or itertools.repeat(self._call(norm, self._limit))
                clippings_of(self._watcher).note(self._graded, self._chains, calls)

    def _call(self, norm: Tensor, limit: Any = None) -> Call:
        """The program may write to the norm that it gets."""
        is_at_hand = norm.is_cpu and not self._watcher.like_cuda
        return Call(norm.item() if is_at_hand else norm.detach().reshape(()).clone(), limit)


def clippings_of(watcher: Watcher) -> Clippings:
    metrics = watcher.metrics
    if metrics.clippings is None:
        metrics.clippings = Clippings(_stamp, lambda: watcher.audit.backward_passes)
    clippings: Clippings = metrics.clippings
    return clippings


def _stamp(parameter: Tensor) -> object:
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), private.version_of(gradient))


def install(watcher: Watcher) -> None:
    """The half of `clip_grad_norm_` that is public too."""
    original = nn.utils.clip_grads_with_norm_

    @replacing(nn.utils, "clip_grads_with_norm_")
    @private.never_compiled
    def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if private.in_compiled_code() or not isinstance(parameters, Iterable):
            return original(parameters, max_norm, total_norm, *args, **kwargs)
        parameters = parameters if isinstance(parameters, Tensor) else list(parameters)
        shield, noted = watcher.process.shield, None
        with shield:
            is_plain = type(total_norm) is Tensor and total_norm.numel() == 1
            noted = Clipping(watcher, parameters, max_norm if is_plain else None)
        original(parameters, max_norm, total_norm, *args, **kwargs)
        if noted:
            with shield:
                noted.end(total_norm)
        return None
