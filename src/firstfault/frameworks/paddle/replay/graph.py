"""What a traced replay keeps: each operation, with its operands, results and their gradients."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.record.tape import Call, LayerCall
from firstfault.frameworks.paddle.replay.playback import Replay
from firstfault.watched.process import is_for_the_program
from firstfault.watched.trees import mapped


class Value:
    """A tensor between two writes to it."""

    def __init__(self, live: Tensor, step: Step | None, original: Tensor | None = None) -> None:
        self.tensor = values.copy_of(live)
        self.version = live.inplace_version if private.is_plain(live) else 0
        self.step = step
        self.original = original  # The program's own, for one that came from outside.
        self.is_parameter = isinstance(original, private.Parameter)
        self.from_model: bool = self.is_parameter or bool(step and step.from_model)
        self.peak, self.kinds = values.inspect(self.tensor)
        self.users: list[Step] = []
        self.hook: Step | None = None  # The program's own.
        self.gradient: Tensor | None = None
        self.gradient_peak = 0.0
        self.gradient_kinds: tuple[str, ...] = ()

    def listen(self, live: Tensor) -> None:
        if not live.stop_gradient and values.is_float(live):
            private.add_hook(live, self._on_gradient)

    def _on_gradient(self, gradient: Tensor | None) -> None:
        local = None if gradient is None else private.dense(gradient)
        if local is not None:
            self.gradient = values.copy_of(local)
            self.gradient_peak, self.gradient_kinds = values.inspect(self.gradient)


class Step:
    """One operation of a traced replay."""

    def __init__(self, call: Call, args: Any, kwargs: Any, number: int) -> None:
        self.call, self.args, self.kwargs, self.number = call, args, kwargs, number
        self.inputs: list[Value] = values.leaves([args, kwargs], Value)
        self.outputs: list[Value] = []
        self.from_model: bool = call.layer is not None or any(v.from_model for v in self.inputs)

    @functools.cached_property
    def operands(self) -> list[Any]:
        """In the order in which they are written."""
        given = [*self.args, *self.kwargs.values()]
        return given[::-1] if self.call.kernel.reflected else given

    def arriving(self) -> float:
        """The largest gradient of its outputs."""
        return max(output.gradient_peak for output in self.outputs)


class Graph:
    replay: Replay

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.calls_of: Counter[int] = Counter()  # By the id of a layer.
        self._numbers: dict[LayerCall, int] = {}
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._last_write: Step | None = None

    def __del__(self) -> None:
        """Steps and values refer to each other, and would hold their tensors until a collection."""
        for step in self.steps:
            step.outputs = []
            for value in step.inputs:
                value.users, value.hook = [], None

    def admit(self, copy: Tensor, original: Tensor) -> None:
        self._values[id(copy)] = (copy, Value(copy, None, original))

    def value_of(self, tensor: Tensor) -> Value:
        known = self._values.get(id(tensor), (None, None))[1]
        if known is None:
            return self._renew(tensor, None)
        write = self._last_write
        if write and private.is_plain(tensor) and known.version != tensor.inplace_version:
            # Written through a view. That write is all that is known of the new contents.
            write = Step(write.call, (*write.args, known), write.kwargs, write.number)
            self.steps.append(write)
            write.outputs = [self._renew(tensor, write)]
            return write.outputs[0]
        return known

    def number_of(self, layer_call: LayerCall | None) -> int:
        return self._numbers[layer_call] if layer_call else 1

    def follow(self, call: Call, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        known_args, known_kwargs = mapped((args, kwargs), self.value_of, Tensor)
        step = Step(call, known_args, known_kwargs, len(self.steps))
        tensors, kind = values.leaves([args, kwargs]), call.kernel.kind
        for one in call.layer.outwards() if call.layer else ():
            if one not in self._numbers:
                self.calls_of[id(one.layer)] += 1
                self._numbers[one] = self.calls_of[id(one.layer)]
        for value, tensor in zip(step.inputs, tensors, strict=False):
            if value.step is None and not value.users:
                value.listen(tensor)
            value.users.append(step)
        self.steps.append(step)
        result = run()
        if kind in (Kind.HOOK, Kind.FLAG):
            step.inputs[0].hook = step if kind is Kind.HOOK else step.inputs[0].hook
            step.inputs[0].listen(tensors[0])  # Once more, to see what the hook made of it.
            return result
        made = [*tensors[: kind is Kind.WRITE], *values.leaves(result)]
        for tensor in {id(tensor): tensor for tensor in made}.values():
            if kind is Kind.WRITE or not any(tensor is given for given in tensors):
                step.outputs.append(self._renew(tensor, step))
        if kind is Kind.WRITE:
            self._last_write = step
        return result

    def _renew(self, tensor: Tensor, step: Step | None) -> Value:
        value = Value(tensor, step)
        self._values[id(tensor)] = (tensor, value)
        if step:
            value.listen(tensor)
        return value

    def in_float64(self, step: Step) -> list[Tensor] | None:
        """The step's results, computed alone."""
        return self._alone(step, None, True)

    def contribution(self, step: Step, value: Value, *, wide: bool = False) -> Tensor | None:
        """The gradient that this step alone hands to one operand; None if it cannot be had."""
        found = self._alone(step, value, wide)
        return found[0] if found else None

    def _alone(self, step: Step, subject: Value | None, wide: bool) -> list[Tensor] | None:
        leaves: dict[Value, Tensor] = {}

        def widened(tensor: Tensor) -> Tensor:
            return tensor.astype("float64") if wide and values.is_float(tensor) else tensor

        def operand(value: Value) -> Tensor:
            if not private.is_plain(value.tensor):
                return value.tensor
            if value not in leaves:
                leaves[value] = widened(values.copy_of(value.tensor))
                # A fused kernel may insist on the gradients of all its weights.
                leaves[value].stop_gradient = value is not subject and value.gradient is None
            with paddle.enable_grad():
                return self.replay.adopt(leaves[value].clone())  # A leaf cannot be written to.

        kernel = step.call.kernel
        if kernel.kind is Kind.PARTIAL_BACKWARD:
            return None
        try:
            args, kwargs = mapped((step.args, step.kwargs), operand, Value)
            with self.replay.repeating(step.call):
                results = values.leaves(kernel.function(*args, **kwargs))
                results = values.leaves(args)[:1] if kernel.kind is Kind.WRITE else results
                if subject is None:
                    return results
                pairs = [
                    (result, widened(values.copy_of(output.gradient)))
                    for result, output in zip(results, step.outputs, strict=False)
                    if output.gradient is not None and not result.stop_gradient
                ]
                paddle.autograd.backward([p[0] for p in pairs], [p[1] for p in pairs])
            found = private.own_gradient(leaves[subject])
            return [paddle.zeros_like(subject.tensor) if found is None else found]
        except Exception as error:
            if is_for_the_program(error):
                raise
            return None  # Not every kernel has a float64 form or runs alone; callers do without.
