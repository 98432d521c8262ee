"""In which way a tensor differs from the slice that it should equal."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from firstfault.compare import metrics
from firstfault.compare.alignment import windows
from firstfault.compare.alignment.archive import Link
from firstfault.compare.alignment.passes import Pass, Runner
from firstfault.compare.alignment.program import Enough, Node
from firstfault.compare.metrics import Array
from firstfault.observations.divergence import Slice

_MOST_SHOWN = 4


def slice_at(
    index: int, link: Link, arrays: Mapping[int, Array], runner: Runner, base: Pass
) -> Slice | None:
    """How the blamed tensor was paired, and in which way it is wrong."""
    archive, window, array = runner.archive, link.window, arrays[index]
    whole = archive.array(link.index)
    held = (p for p in base.nodes[index].parents if p in base.links and base.links[p].window)
    picks = (_picked(arrays[p], *archive.paired(link, array), runner.limit) for p in held)
    if picked := next(filter(None, picks), None):
        return Slice(shape=whole.shape, picked=picked)
    leaks_from, is_batch = leak(index, link, array, runner, base)
    if window is None:
        return (
            Slice(shape=whole.shape, leaks_from=leaks_from, is_batch=is_batch)
            if leaks_from
            else None
        )
    expected, got = (part.reshape(-1) for part in archive.paired(link, array))
    shifted = (
        other
        for other in windows.every(whole.shape, array.shape)
        if other.cuts == window.cuts
        and archive.difference(Link(link.index, window=other), array).error <= runner.limit
    )
    other = next(shifted, None) if leaks_from is None else None
    counts = whole.ndim > 0 and whole.shape[-1] > 1 and whole.dtype.kind in "iuf"
    counts = counts and bool((np.diff(whole) == 1).all())
    return Slice(
        shape=whole.shape,
        ours=window.shown(window.in_candidate, array.ndim),
        theirs=window.shown(window.in_reference, whole.ndim),
        found=(
            other.shown(other.in_candidate, array.ndim),
            other.shown(other.in_reference, whole.ndim),
        )
        if other
        else None,
        positions=(_first(got), _first(expected)) if counts else None,
        leaks_from=leaks_from,
        is_batch=is_batch,
    )


def _picked(operand: Array, expected: Array, got: Array, limit: float) -> tuple[str, str] | None:
    """The slice of its operand that a selection took, and the one that has the right values."""

    def place(part: Array) -> str | None:
        for window in windows.every(operand.shape, part.shape):
            found = window.of_reference(operand)
            if not window.has_rest and metrics.difference(part, found).error <= limit:
                return window.shown(window.in_reference, operand.ndim)
        return None

    taken = place(got) if metrics.is_float(got) else None
    return (taken, right) if taken and (right := place(expected)) else None


def leak(
    index: int, link: Link, array: Array, runner: Runner, base: Pass
) -> tuple[str | None, bool]:
    """The slice of an operand, if the result changes with what lies outside that; and whether
    the other rows of the first axis are enough for that.
    """
    held = {
        parent: found.window
        for parent in base.nodes[index].parents
        if (found := base.links.get(parent)) and found.window and found.window.has_rest
    }
    operands = {p: window for p, window in held.items() if "float" in base.nodes[p].operation.dtype}

    def changes(first_axis: bool) -> bool:
        moved = array

        def observe(node: Node, values: Array) -> Array | None:
            nonlocal moved
            if node.index == index:
                moved = values.copy()
                raise Enough
            if (window := operands.get(node.index)) is None:
                return None
            inside = window.in_candidate[: 1 if first_axis else None]
            other = np.random.default_rng(0).normal(1, 1, window.ours) * metrics.peak(values)
            other[inside] = values.reshape(window.ours)[inside]
            return other.reshape(values.shape)

        with suppress(Enough, Exception):  # Odd values may be no valid operand.
            runner.program.run(observe)
        before, after = (runner.archive.paired(link, a)[1] for a in (array, moved))
        return metrics.difference(before, after).error > runner.limit

    if not operands or not changes(first_axis=False):
        return None, False
    parent, window = next(iter(operands.items()))
    shown = window.shown(window.in_candidate, len(base.nodes[parent].operation.shape))
    # Rows of the first axis may also be tokens, but then the input has no batch around them.
    first = next(node for node in base.nodes if node.is_input)
    has_batch = len(first.operation.shape) > 1 and 0 in window.cuts
    return shown, has_batch and changes(first_axis=True)


def _first(values: Array) -> tuple[float, ...]:
    return tuple(map(float, values[:_MOST_SHOWN]))
