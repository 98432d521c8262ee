"""Follow a non-finite value, or gradient, back through a traced replay to where it began.

The first infinity of a step is often a harmless mask, so the search starts from the damage.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.base.kernels import Kind, is_loss
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.base.values import MINUS_INF, NAN
from firstfault.frameworks.paddle.replay.first_operation import FirstOperations
from firstfault.frameworks.paddle.replay.graph import Graph, Step, Value
from firstfault.observations.nonfinite import Circumstance, Operation
from firstfault.training.growth import is_huge


class BlamePriority(IntEnum):
    """Where several origins meet, the lowest is blamed."""

    ACCIDENT = 0
    LOG_OF_ZERO = 1  # Often a mask, written as the logarithm of a prior.
    MASK = 2


@dataclass(frozen=True)
class Origin:
    priority: BlamePriority
    value: Value  # The one that came from outside, was made bad, or got a bad gradient.
    step: Step | None = None
    first_op: Operation | None = None
    turned: Operation | None = None
    entered: tuple[Value, Step] | None = None  # Where outside data first met a layer.
    through_loss: bool = False

    @property
    def order(self) -> tuple[int, bool, int]:
        is_backward = bool(self.first_op and self.first_op.backward)
        number = self.step.number if self.step else -1
        return self.priority, is_backward, -number if is_backward else number


class Origins:
    def __init__(self, graph: Graph, names: Names) -> None:
        self._graph = graph
        self._first_ops = FirstOperations(graph, names)
        self._known: dict[tuple[Value, str], Origin] = {}
        self._of_gradients: dict[Value, Origin | None] = {}

    def of_value(self, value: Value) -> Origin | None:
        """Of its NaNs, or else of its infinities."""
        pending = [value]
        while pending:  # A long loop is too deep for recursion.
            last = pending[-1]
            parents = [p for p in (last.step.inputs if last.step else ()) if self._is_open(p)]
            pending += parents
            if not parents:
                pending.pop()
                for kind in last.kinds if self._is_open(last) else ():
                    self._known[last, kind] = self._explain(last, kind)
        kinds = value.kinds[:1] if NAN in value.kinds else value.kinds
        return first([self._known[value, kind] for kind in kinds])

    def of_gradient(self, value: Value) -> Origin | None:
        visited: list[Value] = []
        found: Value | Origin | None = value
        while isinstance(found, Value):
            visited.append(found)
            is_known = found in self._of_gradients
            found = self._of_gradients[found] if is_known else self._step_back(found)
        self._of_gradients.update(dict.fromkeys(visited, found))
        return found

    def _is_open(self, value: Value) -> bool:
        return bool(value.kinds) and (value, value.kinds[-1]) not in self._known

    def _explain(self, value: Value, kind: str) -> Origin:
        step = value.step
        if step is None:
            is_constant = kind != NAN and not value.tensor.shape and not value.is_parameter
            return Origin(
                BlamePriority.MASK if kind == MINUS_INF or is_constant else BlamePriority.ACCIDENT,
                value,
            )
        if step.call.kernel.kind is Kind.PARTIAL_BACKWARD:
            behind = [self.of_gradient(given) for given in step.inputs if given.gradient_kinds]
            if origin := first(behind):
                return origin
        mask = values.mask_of(values.array(value.tensor), kind)
        from_nan, from_infinity, unexplained = self._inherited(step, kind, mask)
        candidates = from_nan or from_infinity
        if unexplained is not None and unexplained.any():
            candidates = [*candidates, self._made_by(step, value, unexplained)]
        origin = min(candidates, key=lambda candidate: candidate.order)
        at_loss = is_loss(step.call.op)
        turns = kind == NAN and not from_nan
        if origin.step is not step and (
            turns or (at_loss and origin.priority is BlamePriority.MASK)
        ):
            here = self._made_by(step, value, mask)
            if origin.priority is BlamePriority.MASK and not (at_loss and _is_data(origin)):
                origin = here  # An infinity that is meant is not the fault; its misuse is.
            elif turns and origin.turned is None:
                origin = replace(origin, priority=BlamePriority.ACCIDENT, turned=here.first_op)
        return replace(origin, through_loss=True) if at_loss else origin

    def _inherited(
        self, step: Step, kind: str, mask: Any
    ) -> tuple[list[Origin], list[Origin], Any]:
        """Origins of the operands' NaNs and infinities that reach `mask`, and the rest of it."""
        from_nan: list[Origin] = []
        from_infinity: list[Origin] = []
        unexplained = mask
        for given in step.inputs:
            for found in given.kinds:
                if found == NAN and kind != NAN:
                    continue
                if step.call.kernel.is_elementwise and unexplained is not None:
                    reach = values.mask_of(values.array(given.tensor), found)
                    if not (reach & mask).any():
                        continue
                    unexplained = unexplained & ~reach
                    unexplained = unexplained if unexplained.shape == mask.shape else None
                else:
                    unexplained = None
                origin = self._known[given, found]
                if origin.step is None and origin.entered is None and step.call.layer:
                    origin = replace(origin, entered=(given, step))
                (from_nan if found == NAN else from_infinity).append(origin)
        return from_nan, from_infinity, unexplained

    def _made_by(self, step: Step, value: Value, mask: Any) -> Origin:
        first_op, priority = self._first_ops.forward(step, value, mask), BlamePriority.ACCIDENT
        if first_op.circumstance is Circumstance.CONSTANT:
            priority = BlamePriority.MASK
        elif first_op.kernel.startswith("log") and first_op.result.value < 0:
            priority = BlamePriority.LOG_OF_ZERO
        return Origin(priority, value, step, first_op)

    def _step_back(self, value: Value) -> Value | Origin | None:
        """The value from which a bad gradient came to this one, or else its origin."""
        reached = [u for u in value.users if any(o.gradient is not None for o in u.outputs)]
        opaque = None
        for user in reversed(reached):
            upstream = next((output for output in user.outputs if output.gradient_kinds), None)
            if upstream and len(reached) == 1:
                return upstream
            given = self._graph.contribution(user, value)
            if upstream and (given is None or values.kinds_in(given)):
                return upstream
            if values.kinds_in(given):
                return self._in_backward(user, value, given)
            opaque = user if given is None else opaque
        if value.hook:
            return self._in_backward(value.hook, value, value.gradient)
        for step in self._graph.steps:  # A second derivative comes by way of `paddle.grad`.
            is_later = step.number > (value.step.number if value.step else -1)
            if is_later and step.call.kernel.kind is Kind.PARTIAL_BACKWARD:
                spoiled = [output for output in step.outputs if output.gradient_kinds]
                if spoiled:
                    return spoiled[0]
        # Each part may be finite and their sum not, or a step could not be run alone.
        huge = (user for user in reached if is_huge(user.arriving(), values.dtype_of(value.tensor)))
        culprit = max(huge, key=Step.arriving, default=opaque)
        return self._in_backward(culprit, value, value.gradient) if culprit else None

    def _in_backward(self, step: Step, value: Value, gradient: Any) -> Origin:
        """Paddle's `relu` and `softmax` swallow a NaN, which then shows only in the gradient."""
        earlier = first([self.of_value(v) for v in (*step.outputs, *step.inputs) if v.kinds])
        if earlier and (earlier.priority is not BlamePriority.MASK or _is_data(earlier)):
            return earlier
        return Origin(
            BlamePriority.ACCIDENT, value, step, self._first_ops.backward(step, value, gradient)
        )


def first(origins: Iterable[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda origin: origin.order, default=None)


def _is_data(origin: Origin) -> bool:
    """Minus infinity from outside may be a mask; one that a layer takes in is not."""
    operands = origin.entered[1].inputs if origin.entered else []
    return not origin.value.is_parameter and any(value.is_parameter for value in operands)
