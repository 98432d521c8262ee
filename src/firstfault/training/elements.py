"""Arithmetic on what an adapter has read of a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

NAN, INF, MINUS_INF = "nan", "inf", "-inf"


def unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    element = []
    for size in reversed(shape):
        flat, coordinate = divmod(flat, size)
        element.append(coordinate)
    return tuple(reversed(element))


def total_norm(
    tensors: Iterable[Any],
    inspect: Callable[[Any], tuple[float, tuple[str, ...]]],
    norm_over: Callable[[Any, float], float],
) -> float:
    """Also where the squares overflow: each tensor is first divided by its largest magnitude."""
    parts = []
    for tensor in tensors:
        largest, kinds = inspect(tensor)
        if kinds:
            return math.nan if NAN in kinds else math.inf
        if largest:
            parts.append(largest * norm_over(tensor, largest))
    return min(math.hypot(*parts), 1e308)  # Near the end of float64; finite, as the elements are.
