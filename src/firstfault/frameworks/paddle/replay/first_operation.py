"""Describe the operation at which a value turned bad, for the rules."""

from __future__ import annotations

import math
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.frameworks.paddle.replay.graph import Graph, Step, Value
from firstfault.observations.common import Shape
from firstfault.observations.dialect import PADDLE
from firstfault.observations.nonfinite import BadValue, Circumstance, Operand, Operation
from firstfault.training import arrays
from firstfault.training.growth import is_huge
from firstfault.watched import sites

_FILLS = ("full", "fill", "where", "index_put", "assign")
_SUMS = ("add", "sub", "div")
_MOST_SUMS = 3  # As in `(squares - mean**2) / n + eps`.
_ONE_OPERAND = ("to_copy", "logit", "softplus", "clip")  # What follows it is a setting.


def place_of(call: Call, names: Names) -> dict[str, Any]:
    layers = list(call.layer.outwards()) if call.layer else []
    lines = [call.site, call.caller, *(one.site for one in layers)]
    known = [site for site in lines if site and (site.is_users or site is call.site)]
    locations = list(dict.fromkeys(site.location() for site in known))
    library = call.library
    return {
        "op": call.op,
        "module": names.layer(layers[0].layer) if layers else None,
        "location": locations[0] if locations else None,
        "callers": tuple(locations[1:]),
        "library_line": library and sites.library_line(library.code.co_filename, library.line),
        "dialect": PADDLE,
    }


class FirstOperations:
    def __init__(self, graph: Graph, names: Names) -> None:
        self._graph, self._names = graph, names

    def forward(self, step: Step, output: Value, mask: Any) -> Operation:
        kernel, bad = step.call.kernel, values.bad_value(output.tensor, mask)
        element = bad.element if kernel.is_elementwise else None
        given = step.operands if kernel.is_elementwise else step.inputs
        operands = [o for item in given if (o := self._operand(item, element))]
        circumstance = _circumstance(step, bad)
        if step.call.op in ("std", "var") and kernel.neutral == "div" and operands[1].value == 0:
            whole = _first_input(step)
            is_empty = 0 in whole.tensor.shape
            circumstance = Circumstance.EMPTY if is_empty else Circumstance.SINGLE_ELEMENT
            operands = [operand for operand in [self._operand(whole, None)] if operand]
        if kernel.neutral == "to_copy":
            exact = operands[0].value if operands else None
        else:
            wide = None if circumstance else self._graph.in_float64(step)
            place = step.outputs.index(output)
            exact = _exact(wide[place] if wide and place < len(wide) else None, bad)
        return Operation(
            kernel=kernel.neutral,
            result=bad,
            operands=tuple(operands[: 1 if kernel.neutral in _ONE_OPERAND else None]),
            exact=exact,
            circumstance=circumstance,
            on_gradients=_follows_backward(step),
            used_by=_next_use(output, step.call.op),
            **self._place(step),
        )

    def backward(self, step: Step, value: Value, gradient: Tensor) -> Operation:
        kernel, bad = step.call.kernel, values.bad_value(gradient)
        arriving = max(step.outputs or [value], key=lambda output: output.gradient_peak)
        numbers = values.array(arriving.gradient)
        is_elementwise = (
            kernel.is_elementwise and numbers is not None and numbers.shape == bad.shape
        )
        low, high = (None, None) if numbers is None else values.finite_range(numbers)
        incoming = Operand(
            value=values.at(numbers, bad.element) if is_elementwise else None,
            dtype=bad.dtype,
            shape=tuple(arriving.tensor.shape),
            low=low,
            high=high,
        )
        hand_written = kernel.kind in (Kind.CUSTOM, Kind.HOOK)
        name = "backward" if hand_written else f"{kernel.neutral}_grad"
        if is_huge(arriving.gradient_peak, bad.dtype):
            name = "mul"  # What arrives is already huge, and is multiplied on.
        elif incoming.value == 0:
            name = "div"
        own = values.array(value.tensor)
        is_pointwise = kernel.is_elementwise or not value.peak
        return Operation(
            kernel=name,
            result=bad,
            operands=(incoming,),
            backward=True,
            hand_written=hand_written,
            forward_input=values.at(own, bad.element) if is_pointwise else None,
            exact=_exact(self._graph.contribution(step, value, wide=True), bad),
            **self._place(step),
        )

    def _place(self, step: Step) -> dict[str, Any]:
        layer = step.call.layer
        return {
            **place_of(step.call, self._names),
            "module_type": type(layer.layer).__name__ if layer else None,
            "call": self._graph.number_of(layer),
        }

    def _operand(self, item: Any, element: Shape | None) -> Operand | None:
        if not isinstance(item, Value):
            is_number = isinstance(item, float | int) and type(item) is not bool
            return Operand(value=float(item)) if is_number else None
        numbers = values.array(item.tensor)
        if numbers is None:
            if element is None:
                return None
            numbers = item.tensor.numpy().astype("float64")
        named = None if item.original is None else self._names.tensor(item.original)
        value = None if element is None else values.at(numbers, element)
        learned = _is_learned(item)
        return arrays.operand(
            numbers,
            value,
            dtype=values.dtype_of(item.tensor),
            name=named.name if named else None,
            maker=_true_maker(item).call.maker() if item.step else None,
            learned=learned,
            raw=None if learned or element is None else values.at(_raw(item), element),
            terms=_terms(item, _MOST_SUMS),
        )


def _is_learned(value: Value) -> bool:
    """Whether a weight had a part in it."""
    pending, seen = [value], {value}
    while pending:
        last = pending.pop()
        if last.is_parameter or (last.step and _follows_backward(last.step)):
            return True
        parents = set(last.step.inputs if last.step else ()) - seen
        seen |= parents
        pending += parents
    return False


def _raw(value: Value) -> Any:
    """Its elements as they were before any arithmetic with plain numbers."""
    while value.step and value.step.call.kernel.is_elementwise:
        given = [parent for parent in value.step.inputs if parent.tensor.shape]
        if len(given) != 1:
            break
        value = given[0]
    numbers = values.array(value.tensor)
    return value.tensor.numpy() if numbers is None else numbers


def _terms(value: Value, depth: int) -> float:
    step = value.step
    if not (depth and step and step.inputs and step.call.kernel.neutral in _SUMS):
        return 0.0
    return max(max(term.peak, _terms(term, depth - 1)) for term in step.inputs)


def _next_use(value: Value, op: str) -> str | None:
    while value.users:
        user = value.users[0]
        if user.call.op != op and user.call.kernel.kind is not Kind.VIEW:
            return user.call.op
        if not user.outputs:
            break
        value = user.outputs[0]
    return None


def _true_maker(value: Value) -> Step:
    """Past reshapes and the like, which say nothing of the numbers."""
    step = value.step
    assert step
    while step.call.kernel.kind is Kind.VIEW and step.inputs and step.inputs[0].step:
        step = step.inputs[0].step
    return step


def _first_input(step: Step) -> Value:
    """What the program passed to a function that is made of several kernels."""
    value = step.inputs[0]
    while (maker := value.step) and maker.inputs:
        if maker.call.site is not step.call.site or maker.call.entry != step.call.entry:
            break
        value = maker.inputs[0]
    return value


def _follows_backward(step: Step) -> bool:
    return step.call.edits_gradient or any(
        value.step and value.step.call.kernel.kind is Kind.GET_GRADIENT for value in step.inputs
    )


def _circumstance(step: Step, bad: BadValue) -> Circumstance | None:
    name, first = step.call.kernel.neutral, next(iter(step.inputs), None)
    is_nan = math.isnan(bad.value)
    written = [n for n in values.leaves(step.operands, float) if not math.isfinite(n)]
    if written and (not is_nan or any(part in name for part in _FILLS)):
        return Circumstance.CONSTANT
    if first is None or not is_nan:
        return None
    if 0 in first.tensor.shape:
        return Circumstance.EMPTY
    is_masked = first.kinds == (values.MINUS_INF,)
    return Circumstance.MASKED_ROW if is_masked and "softmax" in step.call.kernel.name else None


def _exact(wide: Tensor | None, bad: BadValue) -> float | None:
    numbers = values.array(wide)
    is_comparable = numbers is not None and numbers.shape == bad.shape and bad.dtype != "float64"
    return float(numbers[bad.element]) if is_comparable else None
