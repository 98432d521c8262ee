"""See each PyTorch function that a model calls, with its module and its line."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import BuiltinMethodType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from firstfault.compare import lines
from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.metrics import Array
from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.operations import Kind, classify
from firstfault.frameworks.torch.base.values import dtype_name
from firstfault.observations.divergence import Operation
from firstfault.watched import sites
from firstfault.watched.patches import Patches, with_subclasses

Function = Callable[..., Any]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPERATORS = "add|sub|mul|truediv|div|floordiv|mod|pow|matmul|and|or|xor"
_SPELLING = re.compile(rf"__[ri]?({_OPERATORS})__")


class Site(NamedTuple):
    """All calls of one function by one expression in one module, or one stored tensor."""

    name: str
    module: str
    span: sites.Span | None = None

    @property
    def family(self) -> Site:
        """The same in every layer."""
        return self._replace(module=re.sub(r"\d+", "*", self.module))


STORED = "stored"


class Tracer(TorchFunctionMode):
    """Passes every call through. Subclasses do their work in `call`."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[tuple[str, str]] = []
        self.stored: dict[int, str] = {}  # The names of weights, buffers and inputs, by `id`.
        self._location = lines.locator()

    def begin(self, model: nn.Module, call: Call) -> None:
        tensors = {**running.stored_in(model), **call.tensors()}
        self.stored = {id(tensor): name for name, tensor in tensors.items()}
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                entry = (path, type(module).__name__)
                module.register_forward_pre_hook(
                    lambda *_, entry=entry: self.modules.append(entry), prepend=True
                )
                module.register_forward_hook(self._leave, always_call=True)

    def finish(self, result: Any) -> None:
        """Called after the forward pass, with the tracer off."""

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def site(self, function: Function) -> Site:
        innermost, _ = _callers(sys._getframe())
        module = self.modules[-1][0] if self.modules else ""
        return Site(name_of(function), module, innermost.span() if innermost else None)

    def describe(self, function: Function, result: Tensor, constants: str = "") -> Operation:
        innermost, users = _callers(sys._getframe())
        module, kind = self.modules[-1] if self.modules else ("", None)
        return replace(
            of_tensor(name_of(function), result),
            module=module or None,
            module_type=kind,
            location=self._location(users or innermost),
            inner=self._location(innermost) if users and users != innermost else None,
            constants=constants,
        )

    def _leave(self, *_: Any) -> None:
        self.modules.pop()


class Flow:
    """Which operation made, or last wrote to, each tensor that is still alive."""

    def __init__(self) -> None:
        self._makers = WeakIdKeyDictionary()
        self._writers: dict[Ref, int] = {}

    def knows(self, tensor: Tensor) -> bool:
        return tensor in self._makers

    def sources(self, tensors: list[Tensor]) -> tuple[int, ...]:
        found = []
        for tensor in filter(self.knows, tensors):
            maker = self._makers[tensor]
            found.append(max(maker, self._writers.get(private.memory_of(tensor), maker)))
        return tuple(dict.fromkeys(found))

    def made(self, tensor: Tensor, index: int, *, is_view: bool = False) -> None:
        self._makers[tensor] = index
        if not is_view:
            self._writers[private.memory_of(tensor)] = index


@dataclass(frozen=True)
class Side:
    """A model as one side of a comparison runs it."""

    model: nn.Module
    call: Call
    autocast: torch.dtype | None = None
    backward: bool = False
    drive: Callable[[nn.Module, Call], Any] | None = None  # In place of one plain call.

    def run(
        self,
        tracer: Tracer | None = None,
        *,
        seed: int = 0,
        prepare: Callable[[nn.Module], Any] | None = None,
    ) -> dict[str, Array]:
        model = running.fresh(self.model)
        # Only where nothing else has a gradient: the model may write to its input.
        is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
        call = running.private_inputs(self.call, self.backward and is_frozen)
        if prepare:
            prepare(model)
        if tracer:
            tracer.begin(model, call)
        device = next((p.device.type for p in model.parameters()), "cpu")
        mixed = torch.autocast(device, self.autocast) if self.autocast else nullcontext()
        with running.seeded(seed), torch.set_grad_enabled(self.backward):
            whole = _functions_seen_whole(model) if tracer and self.backward else nullcontext()
            with mixed, whole, tracer or nullcontext():
                result = self.drive(model, call) if self.drive else model(*call.args, **call.kwargs)
            if tracer:
                tracer.finish(result)
            return running.arrays_of(result, model, call, self.backward)


@contextmanager
def _functions_seen_whole(model: nn.Module) -> Iterator[None]:
    """Show each `autograd.Function` to the tracer as one call, which then has its own backward."""
    base: Any = torch.autograd.Function
    method = vars(base)["apply"]
    is_native = not isinstance(method, classmethod)  # From PyTorch 2.14 on.
    # Even an `apply` that was bound earlier asks the next class, if it is written in Python.
    owner = base if is_native else base.__mro__[1]

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        def whole(*args: Any, **kwargs: Any) -> Any:
            original = method.__get__(None, kind) if is_native else super(owner, kind).apply
            return original(*args, **kwargs)

        whole.__name__, tensors = kind.__name__, tuple(running.tensors_in(args))
        if has_torch_function(tensors):
            return handle_torch_function(whole, tensors, *args, **kwargs)
        return whole(*args, **kwargs)

    patches, aliases = Patches(), _aliases_of_apply(model) if is_native else []
    patches.put(owner, "apply", classmethod(apply))
    for namespace, name, bound in aliases:
        namespace[name] = bound.__self__.apply
    try:
        yield
    finally:
        patches.undo()
        for namespace, name, bound in aliases:
            namespace[name] = bound


def _aliases_of_apply(model: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """As in `triple = Triple.apply`: beside the function, beside a layer's code, or in a layer."""
    layers, kinds = list(model.modules()), set(with_subclasses(torch.autograd.Function))
    forwards = (getattr(owner, "forward", None) for owner in (*kinds, *layers))
    spaces = [*map(vars, layers), *(getattr(forward, "__globals__", {}) for forward in forwards)]
    return [
        (namespace, name, value)
        for namespace in {id(space): space for space in spaces}.values()
        for name, value in namespace.items()
        if type(value) is BuiltinMethodType
        and value.__name__ == "apply"
        and isinstance(value.__self__, type)
        and value.__self__ in kinds
    ]


def name_of(function: Function) -> str:
    name = str(getattr(function, "__name__", function))
    if name == "__get__":  # A property, such as `T`.
        name = getattr(getattr(function, "__self__", None), "__name__", name)
    if operator := _SPELLING.fullmatch(name):
        return operator[1].replace("truediv", "div")
    return name.strip("_") if name.startswith("__") else name.removesuffix(".default")


def written_by(function: Function, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that a call is meant to change."""
    known = classify(function)
    if known.kind is Kind.WRITE or known.name == "detach_" or kwargs.get("inplace"):
        return running.tensors_in(args[:1])
    return running.tensors_in(kwargs.get("out"))


def shares_memory(tensor: Tensor, others: list[Tensor]) -> bool:
    return private.memory_of(tensor) in map(private.memory_of, others)


def of_tensor(name: str, tensor: Tensor) -> Operation:
    dtype = dtype_name(tensor.dtype)
    return Operation(name=name, dtype=dtype, shape=tuple(tensor.shape), ran_on=str(tensor.device))


def of_stored(name: str, tensor: Tensor) -> Operation:
    module = name.rpartition(".")[0] or None
    return replace(of_tensor(STORED, tensor), node=name, module=module, is_stored=True)


def _callers(frame: FrameType | None) -> tuple[sites.Site | None, sites.Site | None]:
    return lines.callers(frame, _TORCH, Side.run.__code__)
