"""What the alignment needs of a backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from firstfault.compare.metrics import Array, Outputs
from firstfault.compare.saving import Excerpt
from firstfault.observations.divergence import Operation


@dataclass(frozen=True)
class Node:
    """One tensor. `index` counts them in the order in which a run makes or first reads them."""

    index: int
    operation: Operation
    parents: tuple[int, ...] = ()
    is_view: bool = False  # It only rearranges or selects.
    is_input: bool = False


# It must not keep the array, unless the node is stored. What it returns replaces the tensor.
Observer = Callable[[Node, Array], Array | None]


@dataclass(frozen=True)
class Result:
    outputs: Outputs
    ends: tuple[int, ...]  # The nodes that made them.


class Enough(BaseException):
    """Ends a run early. A model's own `except Exception` must not catch it."""


class NodeFailed(Exception):
    """The graph runs as a whole, and not node by node."""


class Program(Protocol):
    def run(self, observer: Observer) -> Result:
        """Run once, and show each node to the observer. Its exceptions pass through."""

    def excerpt(self, indices: Sequence[int]) -> Excerpt | None:
        """These nodes for a capsule, with the tensors that enter them. The last is the result."""


def constants_of(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """A call's plain arguments, as a finding shows them."""

    def shown(value: Any) -> str | None:
        if isinstance(value, float):
            return f"{value:.6g}"
        is_sizes = isinstance(value, tuple | list) and all(type(n) is int for n in value)
        return (
            repr(value) if isinstance(value, int | str) or (is_sizes and len(value) < 7) else None
        )

    named = (shown(v) and f"{k}={shown(v)}" for k, v in kwargs.items() if k[:1] != "_")
    return ", ".join(filter(None, [*map(shown, args), *named]))
