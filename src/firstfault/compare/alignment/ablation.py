"""Which step one side has and the other lacks: leave steps out until the two agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from firstfault.compare.alignment.program import Enough, Node, Program
from firstfault.compare.metrics import Array

_MOST_TRIALS = 32  # Each is a run up to the blamed operation.
_LONGEST = 5
_MOST_WEIGHTS = 4
_NEUTRAL = (0.0, 1.0, -np.inf)  # In a sum, in a product, and among the scores of a softmax.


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
        is_wider = set(chain) > set(found)
        if is_wider and _agrees_with(program, start, chain[-1], np.copy, steps[-1], agrees):
            found = chain
    return found


def ignored(
    program: Program, nodes: Sequence[Node], steps: Sequence[int], agrees: Callable[[Array], bool]
) -> int | None:
    """A weight, such as a bias or an attention sink, that the other side does without."""
    stored = (n for n in steps if nodes[n].operation.is_stored and not nodes[n].is_input)
    for weight in [n for n in stored if "float" in nodes[n].operation.dtype][-_MOST_WEIGHTS:]:
        for value in _NEUTRAL:
            filled = partial(np.full_like, fill_value=value)
            if _agrees_with(program, weight, weight, filled, steps[-1], agrees):
                return weight
    return None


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


def _agrees_with(
    program: Program,
    source: int,
    target: int,
    change: Callable[[Array], Array],
    end: int,
    agrees: Callable[[Array], bool],
) -> bool:
    """In a run in which `target` is what `change` makes of `source`."""
    kept: Array | None = None
    verdict = False

    def observe(node: Node, array: Array) -> Array | None:
        nonlocal kept, verdict
        if node.index == source:
            kept = change(array)
        replacement = kept if node.index == target else None
        if node.index == end:
            verdict = agrees(array if replacement is None else replacement)
            raise Enough
        return replacement

    with suppress(Enough, Exception):  # What follows may not take the changed tensor.
        program.run(observe)
    return verdict
