"""Note what `clip_grad_norm_` and `clip_grad_value_` do to the gradients, for metrics.csv.

An optimizer's own `grad_clip` comes after the gradients are read, and so needs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.base import private, values
from firstfault.training.clipping import Call, Clippings, calls_in, norm_before
from firstfault.training.run import Run


class PaddleClippings(Clippings):
    def __init__(self, run: Run) -> None:
        super().__init__(lambda parameter: run.backward_passes, lambda: run.backward_passes)

    def before(self, parameters: Sequence[Any], limit: Any) -> Callable[[Any], None]:
        """`limit` is the largest norm, if it clips by norm. Returns what takes its result."""
        graded = [p for p in parameters if isinstance(p, Tensor) and _gradient(p) is not None]
        chains, measured = self.so_far(graded), None
        if type(limit) not in (int, float):
            measured = [Call(_gradient(p).detach().astype("float32").norm()) for p in graded]

        def after(norm: Any) -> None:
            calls = (
                itertools.repeat(Call(norm.detach().clone(), limit))
                if measured is None
                else measured
            )
            self.note(graded, chains, calls)

        return after

    def norm_before(self, parameters: Sequence[Tensor], after: float) -> float | None:
        groups = self.take(parameters)
        if unread := [call for call in calls_in(groups) if isinstance(call.norm, Tensor)]:
            norms = private.stack([call.norm.astype("float32").reshape([]) for call in unread], 0)
            for call, norm in zip(unread, norms.tolist(), strict=True):
                call.norm = norm
        return norm_before(groups, after, lambda group: values.norm(map(private.gradient, group)))


def _gradient(parameter: Tensor) -> Any:
    gradient = private.own_gradient(parameter)
    return gradient if gradient is not None and private.is_plain(gradient) else None
