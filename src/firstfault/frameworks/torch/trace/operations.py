"""What a trace keeps of each tensor and each operation, so that the operation can be run again."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.operations import Function
from firstfault.observations.common import Shape
from firstfault.watched.sites import Site

_LONGEST_ANSWER = 4096  # A cap on memory, for a list that the program read.


@dataclass(slots=True, eq=False)
class Value:
    """One tensor, without its elements."""

    ref: Ref
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    nbytes: int
    memory: int  # Equal for views of one another.
    is_outside: bool  # No operation of the trace made it.
    version: int = -1  # This and the next three are as it entered the trace.
    needs_grad: bool = False
    has_history: bool = False  # Autograd made it, out of sight.
    copy: Tensor | None = None  # Of a small one that is no parameter.
    last_use: int = -1  # The number of the last operation that needs it.

    @classmethod
    def of(cls, tensor: Tensor, ref: Ref, *, is_outside: bool) -> Value:
        shape, is_dense = shape_of(tensor), values.is_dense(tensor)
        nbytes = tensor.numel() * tensor.element_size() if is_dense else 0
        memory = private.storage_key(tensor) if is_dense else id(ref)
        return cls(ref, shape, tensor.dtype, tensor.device, nbytes, memory, is_outside)


@dataclass(slots=True, eq=False)
class Operation:
    number: int
    function: Function
    callee: Any  # None where running it would run the program's Python.
    args: Any  # This and the next are encoded.
    kwargs: Any
    operands: list[Value]
    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    random: Sequence[tuple[Any, Any]]  # The generators that it may draw from, with their states.
    lines: tuple[Site, ...]  # The user's, innermost first.
    library: Site | None
    results: list[Value] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)  # Of the results, as it left them.
    writes: list[Value] = field(default_factory=list)
    answer: Any = None  # What it handed to Python, on which the program may have acted.


class Entered(NamedTuple):
    module: Ref
    kept: nn.Module | None  # One without parameters, which may have been made for this call alone.
    inputs: list[Value]
    keywords: dict[str, Value]


class Left(NamedTuple):
    results: list[Value]


def memory_of(tensor: Tensor) -> Ref:
    """The key of every map from memory to its maker. Unlike an address, it is never used again."""
    return weakref.ref(tensor.untyped_storage())


def shape_of(tensor: Tensor) -> Shape:
    return () if tensor.is_nested or nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def answer_of(result: Any) -> Any:
    """What can be compared of a result that is no tensor. An array counts by its first element."""
    if type(result) in (bool, int, float):
        return result
    if type(result) is list:
        return result[:_LONGEST_ANSWER]
    return result.item(0) if type(result).__name__ == "ndarray" and result.size else None


def first_of(answer: Any) -> Any:
    while type(answer) is list and answer:
        answer = answer[0]
    return answer
