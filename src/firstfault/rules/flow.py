"""Align two computations by their data flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol


class HasParents(Protocol):
    @property
    def parents(self) -> Sequence[int]: ...


def astray(
    nodes: Sequence[HasParents], ends: Iterable[int], agrees: Callable[[int], bool]
) -> list[int]:
    """The nodes from which an end is reached with no tensor on the way that agrees.

    Other tensors that differ are harmless: they were fused, folded or reordered.
    """
    found, pending = set(), list(ends)
    while pending:
        index = pending.pop()
        if index not in found and not agrees(index):
            found.add(index)
            pending += nodes[index].parents
    return sorted(found)
