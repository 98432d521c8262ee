"""A PyTorch model as a program of nodes, for the alignment."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from firstfault.compare.alignment.program import Enough, Node, Observer, Result, constants_of
from firstfault.compare.backends.torch import running, tracing
from firstfault.compare.backends.torch.excerpt import Recorder
from firstfault.compare.backends.torch.running import Call, as_array, tensors_in
from firstfault.compare.backends.torch.tracing import Flow, Function, Side, Tracer
from firstfault.compare.metrics import Array
from firstfault.compare.saving import Excerpt
from firstfault.observations.divergence import Operation
from firstfault.watched.trees import mapped

_COPIES = frozenset(["contiguous", "clone", "reshape", "flatten", "to", "float", "type_as"])


@dataclass(frozen=True)
class TorchProgram:
    side: Side

    def run(self, observer: Observer) -> Result:
        tracer = _Observing(observer)
        return Result(self.side.run(tracer), tracer.ends)

    def excerpt(self, indices: Sequence[int]) -> Excerpt | None:
        with suppress(Enough):
            self.side.run(tracer := _Excerpting(indices))
        return tracer.excerpt


class _Observing(Tracer):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.ends: tuple[int, ...] = ()
        self._observer, self._flow, self._count = observer, Flow(), 0
        self._inputs: set[int] = set()
        self._substitutes: dict[int, Tensor] = {}  # For stored tensors, which must not be written.

    def begin(self, model: nn.Module, call: Call) -> None:
        super().begin(model, call)
        self._inputs = set(map(id, call.tensors().values()))

    def finish(self, result: Any) -> None:
        self.ends = self._flow.sources(list(running.flattened(result).values()))

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        given = tensors_in([args, kwargs])
        for tensor in given:
            self._meet(tensor)
        if self._substitutes:
            args, kwargs = mapped([args, kwargs], lambda t: self._substitutes.get(id(t), t), Tensor)
        result = self._computed(function, args, kwargs)
        written, used = tracing.written_by(function, args, kwargs), tensors_in([args, kwargs])
        parents = self._flow.sources(given)
        for tensor in written or [t for t in tensors_in(result) if not any(t is u for u in used)]:
            is_alias = not written and tracing.shares_memory(tensor, used)
            operation = self.describe(function, tensor, _constants(function, args, kwargs))
            node = Node(self._count, operation, parents, is_alias or operation.name in _COPIES)
            replacement = self._show(node, tensor)
            if replacement is not None and written:
                tensor.detach().copy_(replacement)
            elif replacement is not None:
                if not is_alias:  # Later code may count on its strides.
                    replacement = torch.empty_like(tensor).copy_(replacement)
                result = _swapped(result, tensor, replacement)
                tensor, is_alias = replacement, False
            self._flow.made(tensor, node.index, is_view=is_alias)
        return result

    def _computed(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def _meet(self, tensor: Tensor) -> None:
        if self._flow.knows(tensor):
            return
        name = self.stored.get(id(tensor))
        operation: Operation = tracing.of_stored(name or "a constant", tensor)
        node = Node(self._count, operation, is_input=id(tensor) in self._inputs)
        if (replacement := self._show(node, tensor)) is not None and name:
            self._substitutes[id(tensor)] = replacement
        self._flow.made(tensor, node.index)

    def _show(self, node: Node, tensor: Tensor) -> Tensor | None:
        self._count += 1
        array: Array | None = self._observer(node, as_array(tensor))
        return None if array is None else running.like(tensor, array)


class _Excerpting(_Observing):
    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__(lambda node, array: None)
        self._indices, self._recorder = indices, Recorder()
        self.excerpt: Excerpt | None = None

    def _computed(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._recorder:
            return function(*args, **kwargs)

    def _show(self, node: Node, tensor: Tensor) -> Tensor | None:
        if node.index == self._indices[-1]:
            self.excerpt = self._recorder.excerpt(tensor)
            raise Enough
        if node.index not in self._indices:
            self._recorder.take_as_given(tensor)
        return super()._show(node, tensor)


def _constants(function: Function, args: Any, kwargs: dict[str, Any]) -> str:
    """Without running statistics, a batch norm takes the batch's in eval mode too."""
    is_untracked = function is nn.functional.batch_norm and args[1] is None
    return "running_mean=None, " * is_untracked + constants_of(args, kwargs)


def _swapped(result: Any, old: Tensor, new: Tensor) -> Any:
    return mapped(result, lambda tensor: new if tensor is old else tensor, Tensor)
