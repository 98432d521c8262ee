"""Which step one side has and the other lacks: leave steps out until the two agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from firstfault.compare.alignment.program import Enough, Node, Program
from firstfault.compare.metrics import Array

_MOST_TRIALS = 32  # Each is a run up to the blamed operation.
_LONGEST = 5


def surplus(
    program: Program,
    nodes: Sequence[Node],
    steps: Sequence[int],
    agrees: Callable[[Array], bool],
) -> list[int]:
    """The steps without which the last of `steps` gives what the other side has."""
    found: list[int] = []
    for start, chain in _chains(nodes, steps)[:_MOST_TRIALS]:
        # Without its `tanh`, `50 * tanh(x / 50)` does nothing, and yet all three are to be added.
        if set(chain) > set(found) and _agrees_without(program, start, chain, steps[-1], agrees):
            found = chain
    return found


def _chains(nodes: Sequence[Node], steps: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Runs of steps that keep the shape and the type, each with its operand; short ones first."""
    found = []
    level: list[tuple[int, list[int]]] = [(n, []) for n in steps if not nodes[n].is_view]
    for _ in range(_LONGEST):
        longer = [
            (parent, [first, *rest])
            for first, rest in level
            if first in steps
            for parent in nodes[first].parents
            if _can_stand_for(nodes[parent], nodes[first])
        ]
        found += longer
        level = longer
    return found


def _can_stand_for(operand: Node, result: Node) -> bool:
    one, other = operand.operation, result.operation
    is_weight = one.is_stored and not operand.is_input
    return (one.shape, one.dtype) == (other.shape, other.dtype) and not is_weight


def _agrees_without(
    program: Program, start: int, chain: Sequence[int], end: int, agrees: Callable[[Array], bool]
) -> bool:
    kept: Array | None = None
    verdict = False

    def observe(node: Node, array: Array) -> Array | None:
        nonlocal kept, verdict
        if node.index == start:
            kept = array.copy()
        replacement = kept if node.index == chain[-1] else None
        if node.index == end:
            verdict = agrees(array if replacement is None else replacement)
            raise Enough
        return replacement

    with suppress(Enough, Exception):  # What follows may not take the unchanged operand.
        program.run(observe)
    return verdict
