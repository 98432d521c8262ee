"""Note what `clip_grad_norm_` and `clip_grad_value_` do to the gradients, for metrics.csv.

An optimizer's own `grad_clip` comes after the gradients are read, and so needs nothing.
"""

from __future__ import annotations

import functools
import itertools
from _thread import get_ident
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from paddle import Tensor, in_dynamic_mode, nn

from firstfault.frameworks.paddle import private, values
from firstfault.watched.patches import Callee
from firstfault.watched.unclipped import Call, Clippings, calls_in, norm_before

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.ledger import Update
    from firstfault.frameworks.paddle.watcher import Watcher

__tracebackhide__ = True  # For pytest.


def install(watcher: Watcher) -> None:
    for name, by_norm in (("clip_grad_norm_", True), ("clip_grad_value_", False)):
        watcher.patches.wrap(nn.utils, name, functools.partial(_noting, watcher, by_norm))


def _noting(watcher: Watcher, by_norm: bool, original: Callee) -> Callee:
    recorder, shield = watcher.recorder, watcher.process.shield

    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not by_norm and isinstance(parameters, Iterator):
            parameters = list(parameters)
        given = [parameters] if isinstance(parameters, Tensor) else parameters
        is_heard = get_ident() == recorder.thread and not (recorder.busy or recorder.divert)
        # By norm, Paddle uses an iterator up before it has clipped anything.
        if not (is_heard and in_dynamic_mode() and isinstance(given, list | tuple)):
            return original(parameters, *args, **kwargs)
        limit = (args[0] if args else kwargs.get("max_norm")) if by_norm else None
        graded, measured = [], None
        with shield, recorder.aside():
            graded = [p for p in given if isinstance(p, Tensor) and _gradient(p) is not None]
            if type(limit) not in (int, float):
                measured = [Call(_gradient(p).detach().astype("float32").norm()) for p in graded]
        norm = original(parameters, *args, **kwargs)
        with shield, recorder.aside():
            if watcher.metrics.clippings is None:
                passes = functools.partial(getattr, watcher.updates, "backward_passes")
                watcher.metrics.clippings = Clippings(lambda parameter: passes(), passes)
            calls = (
                itertools.repeat(Call(norm.detach().clone(), limit))
                if measured is None
                else measured
            )
            clippings = watcher.metrics.clippings
            clippings.note(graded, clippings.so_far(graded), calls)
        return norm

    return clip


def _gradient(parameter: Tensor) -> Any:
    gradient = private.own_gradient(parameter)
    return gradient if gradient is not None and private.is_plain(gradient) else None


def take_down(watcher: Watcher, update: Update, after: float) -> None:
    clippings = watcher.metrics.clippings
    if clippings and clippings.noted:
        groups = clippings.take(update.parameters)
        unread = [call for call in calls_in(groups) if isinstance(call.norm, Tensor)]
        if unread:
            norms = private.stack([call.norm.astype("float32").reshape([]) for call in unread], 0)
            for call, norm in zip(unread, norms.tolist(), strict=True):
                call.norm = norm
        before = norm_before(groups, after, lambda group: values.norm(map(private.gradient, group)))
        watcher.metrics.before_clipping[id(update.record)] = (update.record, before)
