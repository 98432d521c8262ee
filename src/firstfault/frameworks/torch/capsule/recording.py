"""Take down the last kernels before a fault, and which of them made whose operands."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.base.stored_tensors import is_storable
from firstfault.frameworks.torch.capsule.program import encode, is_expressible
from firstfault.frameworks.torch.replay.taint import Mark
from firstfault.frameworks.torch.replay.tracer import Tracer
from firstfault.storage.capsule_folder import MOST_OPERATIONS, Step
from firstfault.watched.trees import mapped

_WINDOW = 1024
_MOST_HELD_BYTES = 256 * 2**20


class Reached(BaseException):
    """Ends the replay: nothing after the failing operation matters."""


@dataclass(eq=False)
class Value:
    tensor: Tensor
    maker: Node | None = None


@dataclass(eq=False)
class Node:
    operation: Any
    args: Sequence[Any]  # With a `Value` for each tensor.
    kwargs: dict[str, Any]
    place: Place | None
    number: int = 0
    results: list[Value | None] = field(default_factory=list)

    @property
    def operands(self) -> list[Value]:
        found: list[Value] = []
        mapped([self.args, self.kwargs], found.append, Value)
        return list(dict.fromkeys(found))


class Kernels:
    """The latest kernels, each with its operands as they were when it ran."""

    def __init__(self) -> None:
        self._nodes: deque[tuple[Node, int]] = deque()
        self._bytes = 0
        self._values: dict[int, dict[object, Value]] = {}  # By storage, then by layout.

    def node(self, operation: Any, args: Any, kwargs: Any, number: int) -> Node | None:
        """For a kernel that is about to run, if a capsule can hold it."""
        is_plain = all(map(is_storable, values.tensors_in([*args, kwargs])))
        if not is_plain or not is_expressible(operation, args, kwargs):
            return None
        given = mapped([args, kwargs], self.value_of, Tensor)
        return Node(operation, given[0], given[1], None, number)

    def value_of(self, tensor: Tensor) -> Value:
        """By memory and layout: autograd hands a saved tensor back as another object."""
        views = self._values.setdefault(private.storage_key(tensor), {})
        return views.setdefault(_layout(tensor), Value(tensor.detach()))

    def before_write(self, tensor: Tensor) -> None:
        if values.is_dense(tensor):
            for value in self._values.pop(private.storage_key(tensor), {}).values():
                value.tensor = value.tensor.clone()

    def add(self, node: Node, results: list[Tensor]) -> None:
        for tensor in results:
            is_new = is_storable(tensor) and _layout(tensor) not in self._values.get(
                private.storage_key(tensor), ()
            )
            node.results.append(self.value_of(tensor) if is_new else None)
        made = [value for value in node.results if value]
        for value in made:
            value.maker = node
        size = 0 if node.operation.is_view else size_of(made)
        self._nodes.append((node, size))
        self._bytes += size
        while self._bytes > _MOST_HELD_BYTES and len(self._nodes) > 1:
            self._forget(*self._nodes.popleft())

    def _forget(self, node: Node, size: int) -> None:
        self._bytes -= size
        for value in filter(None, (*node.results, *node.operands)):
            self._values.get(private.storage_key(value.tensor), {}).pop(_layout(value.tensor), None)
        for value in filter(None, node.results):
            value.maker = None


class Recording(Kernels):
    def __init__(self, goal: Mark) -> None:
        super().__init__()
        self._goal = goal
        self.last: Node | None = None

    def __del__(self) -> None:
        """Nodes and values refer to each other, and would hold their tensors until a collection."""
        for node, _ in self._nodes:
            node.results = []

    def run(self, tracer: Tracer, mark: Mark, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        operation = mark.operation
        if mark.number < self._goal.number - _WINDOW and mark[:2] != self._goal[:2]:
            return operation(*args, **kwargs)
        with tracer.own_work():
            if node := self.node(operation, args, kwargs, mark.number):
                node.place = tracer.here(operation.overloadpacket.__name__.strip("_"))
            for tensor in written:
                self.before_write(tensor)
        result = operation(*args, **kwargs)
        is_goal = mark[:2] == self._goal[:2]
        with tracer.own_work():
            if node and (is_goal or _is_repeatable(operation)):
                self.add(node, values.tensors_in(result))
        if is_goal:
            self.last = node
            raise Reached
        return result


class Listing:
    """Nodes as a capsule's steps, and the tensors that have to be stored for them."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self.tensors: dict[str, Tensor] = {}

    def steps(self, nodes: Sequence[Node]) -> list[Step]:
        made: set[Value | None] = set()

        def operand(value: Value) -> str:
            if value not in made:
                self.tensors[self.name(value)] = value.tensor
            return self.name(value)

        steps = []
        for node in nodes:
            args = encode(node.args, operand)
            kwargs = {key: encode(value, operand) for key, value in node.kwargs.items()}
            made.update(node.results)
            results = [self.name(value) if value else None for value in node.results]
            steps.append(Step(str(node.operation), args, kwargs, results, self.place(node)))
        return steps

    def name(self, value: Value) -> str:
        return self._names.setdefault(value, f"t{len(self._names)}")

    def place(self, node: Node) -> str | None:
        return None


def path_to(last: Node, room: int) -> list[Node]:
    """The operations that lead to `last`, as far back as their inputs fit into `room` bytes."""
    chosen, given = {last}, set(last.operands)
    pending = [(-v.maker.number, id(v), v) for v in given if v.maker]
    heapq.heapify(pending)
    while pending and len(chosen) < MOST_OPERATIONS:
        maker = heapq.heappop(pending)[2].maker
        if maker is None or maker in chosen:
            continue
        fresh = set(maker.operands) - given
        after = (given | fresh) - set(maker.results)
        if size_of(after) <= room:
            chosen.add(maker)
            given = after
            for value in (value for value in fresh if value.maker):
                heapq.heappush(pending, (-value.maker.number, id(value), value))  # type: ignore[union-attr]
    return sorted(chosen, key=lambda node: node.number)


def size_of(held: Any) -> int:
    return sum(value.tensor.numel() * value.tensor.element_size() for value in held)


def _layout(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _is_repeatable(operation: Any) -> bool:
    """Otherwise its result is stored. So is a view that depends on how memory is laid out."""
    name = operation.overloadpacket.__name__
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    return not (is_random or "empty" in name or "strided" in name)
