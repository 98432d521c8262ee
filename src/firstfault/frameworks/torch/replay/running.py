"""Run a trace's operations again. None of the program's Python is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import private, randomness, values
from firstfault.frameworks.torch.base.encoding import Missing, Ref, decode
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.base.places import invoke
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.frameworks.torch.replay.tracer import Tracer
from firstfault.frameworks.torch.trace.operations import (
    Operation,
    Value,
    answer_of,
    first_of,
    shape_of,
)
from firstfault.training.trials import CannotTry

Autocast = tuple[tuple[str, torch.dtype], ...]


class Unfit(CannotTry):
    """The trace cannot say what the program would have done. Its message says why."""


class Run:
    """The tensors of one run. Its operations need a tracer, which keeps their writes in check."""

    def __init__(self, tracer: Tracer, sandbox: Sandbox) -> None:
        self._tracer, self._sandbox = tracer, sandbox
        self._tensors: dict[int, Tensor] = {}

    def __contains__(self, value: Value) -> bool:
        return id(value.ref) in self._tensors

    def __getitem__(self, value: Value) -> Tensor:
        return self._resolve(value.ref)

    def __setitem__(self, value: Value, tensor: Tensor) -> None:
        self._tensors[id(value.ref)] = tensor

    def release(self, value: Value) -> None:
        self._tensors.pop(id(value.ref), None)

    def borrow(self, value: Value) -> Tensor:
        """The program's own tensor, as it is now."""
        live: Tensor | None = value.ref()
        if live is None or not value.is_outside:
            raise Unfit("a tensor that the step used is gone")
        is_freed = values.is_dense(live) and live.numel() and not live.untyped_storage().nbytes()
        if is_freed or (live.dtype, live.device) != (value.dtype, value.device):
            raise Unfit("a weight has been moved or sharded since")
        self._tracer.taint.admit(live, value.ref, owned=False)
        if values.is_trained_leaf(live):
            self._sandbox.protect_gradient(live)
        return live

    def copy_of(self, value: Value) -> Tensor:
        assert value.copy is not None
        copy = value.copy.clone()
        self._tracer.taint.admit(copy, value.ref, owned=True)
        return copy

    def operate(
        self,
        operation: Operation,
        change: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        *,
        autocast: Autocast | None = None,
        draws_anew: bool = False,
    ) -> tuple[Any, Any, Any]:
        """Returns the arguments and the result."""
        if operation.callee is None:
            raise Unfit(f"`{operation.function.name}` is no plain PyTorch operation")
        try:
            args, kwargs = decode((operation.args, operation.kwargs), self._resolve)
        except Missing:
            raise Unfit("a module that the step used is gone") from None
        args, kwargs = change(args, kwargs) if change else (args, kwargs)
        is_about_object = operation.function.kind in (Kind.DECORATE, Kind.SET_DATA)
        if is_about_object and args[0] is operation.operands[0].ref():
            return args, kwargs, args[0]  # The program's own, which has had this done to it.
        with private.without_modes():
            self._sandbox.protect_generators(generator for generator, _ in operation.random)
            randomness.restore([] if draws_anew else list(operation.random))
        site = next(iter(operation.lines), self._tracer.site)
        with (
            as_recorded(operation.grad, operation.autocast if autocast is None else autocast),
            self._tracer.standing_at(operation.lines, operation.library),
        ):
            result = invoke(operation.callee, args, kwargs, site, operation.library)
        for value, tensor in zip(operation.results, values.tensors_in(result), strict=False):
            self[value] = tensor
        return args, kwargs, result

    def _resolve(self, ref: Ref) -> Tensor:
        if id(ref) not in self._tensors:
            raise Unfit("a tensor was made out of sight")
        return self._tensors[id(ref)]


def check_shapes(operation: Operation, result: Any) -> None:
    """Sizes that the program worked out from them are constants in the trace."""
    with private.without_torch_function():
        shapes = [*map(shape_of, values.tensors_in(result))] if operation.results else []
    if shapes != operation.shapes:
        raise Unfit(f"the shape that `{operation.function.name}` gives depends on the data")


def check_answer(operation: Operation, result: Any) -> None:
    if repr(answer_of(result)) != repr(operation.answer):  # NaN is not equal to itself.
        raise Unfit(f"the program acts on a value that it reads with `{operation.function.name}`")


def may_steer(operation: Operation) -> bool:
    """Whether it gives Python a flag, a count or an index. A float is as a rule only logged."""
    return type(first_of(operation.answer)) in (bool, int)


@contextmanager
def as_recorded(grad: bool, autocast: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(grad))
        dtypes = dict(autocast)
        for device in ("cpu", "cuda", "xpu"):
            if device in dtypes or torch.is_autocast_enabled(device):
                # Without the cache: in an open region it belongs to the program.
                dtype = dtypes.get(device)
                stack.enter_context(torch.autocast(device, dtype, bool(dtype), cache_enabled=False))
        yield
