"""A Paddle model as a program of nodes, for the alignment.

Paddle has no hook for operations, so its kernels' functions are replaced for the length of a run.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, ModuleType
from typing import Any

from firstfault.compare import lines
from firstfault.compare.alignment.program import Node, Observer, Result, constants_of
from firstfault.compare.backends.paddle import running
from firstfault.compare.backends.paddle.running import PaddleCall, Side, paddle
from firstfault.compare.calls import flattened
from firstfault.compare.saving import Excerpt
from firstfault.observations.divergence import Operation
from firstfault.watched.trees import mapped

_PADDLE = os.path.dirname(paddle.__file__) + os.sep
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
# These are written in C++, and bypass `_C_ops`.
_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("gt", "ge", "lt", "le", "eq", "ne", "getitem", "setitem")),
    *("clone", "contiguous", "detach"),
)
_VIEWS = frozenset(
    """reshape transpose squeeze unsqueeze flatten split split_with_num unbind slice strided_slice
    expand getitem clone contiguous detach assign cast view_shape""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class PaddleProgram:
    side: Side

    def run(self, observer: Observer) -> Result:
        tracer = _Tracer(observer)
        outputs = self.side.run(tracer.watching)
        return Result(running.arrays_of(outputs), tracer.sources(list(outputs.values())))

    def excerpt(self, indices: Sequence[int]) -> Excerpt | None:
        """None: a capsule keeps the tensors of a Paddle operation, and not the operation."""
        return None


@functools.cache
def _places() -> list[tuple[Any, str]]:
    """Each owner and name to replace. Some modules bind a kernel when they are imported."""
    kernels = {id(f) for f in vars(paddle._C_ops).values() if isinstance(f, BuiltinFunctionType)}
    owners = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "paddle"]
    found = [
        (owner, name)
        for owner in owners
        if isinstance(owner, ModuleType)
        for name, function in vars(owner).items()
        if id(function) in kernels
    ]
    return found + [(paddle.Tensor, name) for name in _METHODS if name in vars(paddle.Tensor)]


class _Tracer:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._count = observer, 0
        self._makers: dict[int, tuple[weakref.ref[Any], int]] = {}  # By a tensor's `id`.
        self._stored: dict[int, str] = {}
        self._inputs: set[int] = set()
        self._substitutes: dict[int, Any] = {}  # For stored tensors, which must not be written.
        self._layers: list[tuple[str, str]] = []
        self._thread: int | None = threading.get_ident()  # None while we are at work ourselves.
        self._location = lines.locator()

    @contextmanager
    def watching(self, model: Any, call: PaddleCall) -> Iterator[None]:
        stored = {**dict(model.named_parameters()), **dict(model.named_buffers()), **call.tensors()}
        self._stored = {id(tensor): name for name, tensor in stored.items()}
        self._inputs = set(map(id, call.tensors().values()))
        for path, layer in model.named_sublayers(include_self=True):
            entry = (path, type(layer).__name__)
            layer.register_forward_pre_hook(lambda *_, entry=entry: self._layers.append(entry))
            layer.register_forward_post_hook(self._leave)
        before = [(owner, name, vars(owner)[name]) for owner, name in _places()]
        try:
            for owner, name, function in before:
                setattr(owner, name, self._wrapped(name, function))
            yield
        finally:
            for owner, name, function in before:
                setattr(owner, name, function)

    def sources(self, tensors: list[Any]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self._makers[id(t)][1] for t in tensors if self._knows(t)))

    def _wrapped(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._thread != threading.get_ident():
                return function(*args, **kwargs)
            with self._at_work():
                return self._call(name, function, args, kwargs)

        return wrapper

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def _call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = _tensors_in([args, kwargs])
        for tensor in given:
            self._meet(tensor)
        args, kwargs = mapped(
            [args, kwargs], lambda t: self._substitutes.get(id(t), t), paddle.Tensor
        )
        result, parents = function(*args, **kwargs), self.sources(given)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        name = name.strip("_").replace("truediv", "div")
        name = name[1:] if name[0] == "r" and name[1:] in (*_ARITHMETIC, "div") else name
        if is_in_place and _tensors_in(args[:1]):
            target = args[0]
            replacement = self._made(name, target, parents, constants_of(args, kwargs))
            if replacement is not target:
                target.copy_(replacement, True)
                self._makers[id(target)] = weakref.ref(target), self._count - 1
            return result
        used = set(map(id, _tensors_in([args, kwargs])))

        def shown(tensor: Any) -> Any:
            is_new = id(tensor) not in used and tensor._is_initialized()
            return (
                self._made(name, tensor, parents, constants_of(args, kwargs)) if is_new else tensor
            )

        return mapped(result, shown, paddle.Tensor)

    def _leave(self, layer: Any, given: Any, result: Any) -> Any:
        """A result that no operation was seen to make, as a custom one's, is the layer's."""

        def shown(tensor: Any) -> Any:
            if self._knows(tensor) or id(tensor) in self._stored:
                return tensor
            for operand in (operands := _tensors_in(given)):
                self._meet(operand)
            return self._made("forward", tensor, self.sources(operands))

        with self._at_work():
            result = mapped(result, shown, paddle.Tensor)
        self._layers.pop()
        return result

    def _knows(self, tensor: Any) -> bool:
        return id(tensor) in self._makers and self._makers[id(tensor)][0]() is tensor

    def _meet(self, tensor: Any) -> None:
        if self._knows(tensor):
            return
        name = self._stored.get(id(tensor))
        operation = replace(
            _of_tensor("stored", tensor),
            node=name or "a constant",
            module=(name or "").rpartition(".")[0] or None,
            is_stored=True,
        )
        node = Node(self._count, operation, is_input=id(tensor) in self._inputs)
        if (replacement := self._show(node, tensor)) is not tensor and name:
            self._substitutes[id(tensor)] = replacement
        self._makers[id(tensor)] = weakref.ref(tensor), node.index

    def _made(self, name: str, tensor: Any, parents: tuple[int, ...], constants: str = "") -> Any:
        innermost, users = lines.callers(sys._getframe(), _PADDLE, Side.run.__code__)
        module, kind = self._layers[-1] if self._layers else ("", None)
        operation = replace(
            _of_tensor(name, tensor),
            module=module or None,
            module_type=kind,
            location=self._location(users or innermost),
            constants=constants,
        )
        node = Node(self._count, operation, parents, name in _VIEWS)
        tensor = self._show(node, tensor)
        self._makers[id(tensor)] = weakref.ref(tensor), node.index
        return tensor

    def _show(self, node: Node, tensor: Any) -> Any:
        self._count += 1
        array = self._observer(node, running.as_array(tensor))
        return tensor if array is None else running.like(tensor, array)


def _tensors_in(value: Any) -> list[Any]:
    return [t for t in flattened(value, paddle.Tensor).values() if t._is_initialized()]


def _of_tensor(name: str, tensor: Any) -> Operation:
    place = str(tensor.place).removeprefix("Place(").removesuffix(")")
    return Operation(
        name=name, dtype=running.dtype_name(tensor), shape=tuple(tensor.shape), ran_on=place
    )
