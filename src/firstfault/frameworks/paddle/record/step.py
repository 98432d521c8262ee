"""What is kept of a step beside its tape: losses, BatchNorm's statistics, the batch's shape."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor

from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.observations.common import Shape

_MOST_KEPT = 1024  # Of backward passes, and of statistics. A ResNet-152 has 310 of those.
_IS_TEST = 5  # The place of `is_test` among the arguments of `batch_norm`.


class Pass(NamedTuple):
    """One call of backward."""

    serial: int
    loss: Tensor | None
    is_scaled: bool


class RecordedStep:
    def __init__(self) -> None:
        self.passes: deque[Pass] = deque(maxlen=_MOST_KEPT)  # Of earlier steps too.
        self.scaler: Callable[[], Any] = lambda: None
        self._scaled: tuple[weakref.ref[Tensor], Tensor] | None = None
        self.end(0)

    def end(self, serial: int) -> None:
        self.began_as = serial
        # Each with a copy from before this step's forward.
        self.statistics: dict[int, tuple[Tensor, Tensor]] = {}
        self.batch_shape: Shape | None = None
        self.model_calls = 0

    def on_scale(self, args: Any, kwargs: Any, scaled: Any) -> None:
        loss = args[1] if len(args) > 1 else kwargs["var"]
        if scaled is not loss and isinstance(scaled, Tensor):
            self.scaler, self._scaled = weakref.ref(args[0]), (weakref.ref(scaled), loss.detach())

    def on_model_call(self, args: Any) -> None:
        self.model_calls += 1
        if self.batch_shape is None and args and isinstance(args[0], Tensor):
            self.batch_shape = tuple(args[0].shape)

    def before_backward(self, call: Call, root: Tensor) -> None:
        is_scaled = False
        if self._scaled and self._scaled[0]() is root:
            root, is_scaled = self._scaled[1], True
        is_loss = math.prod(root.shape) == 1 and root.is_dense() and values.is_float(root)
        self.passes.append(Pass(call.serial, root.detach() if is_loss else None, is_scaled))

    def before_batch_norm(self, args: Any) -> None:
        if len(args) > _IS_TEST and args[_IS_TEST] is False:
            for tensor in values.leaves(args[1:3]):
                if id(tensor) not in self.statistics and len(self.statistics) < _MOST_KEPT:
                    self.statistics[id(tensor)] = (tensor, values.copy_of(tensor))

    def spoiled_statistics(self) -> list[Tensor]:
        pairs = self.statistics.values()
        if values.norm(live for live, _ in pairs) < math.inf:
            return []
        return [live for live, kept in pairs if values.kinds_in(live) and not values.kinds_in(kept)]

    def restore_statistics(self) -> None:
        for live, kept in self.statistics.values():
            values.overwrite(live, kept)
