"""What the alignment needs of a backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from firstfault.compare.metrics import Array, Outputs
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


class Program(Protocol):
    def run(self, observer: Observer) -> Result:
        """Run once, and show each node to the observer. Its exceptions pass through."""
