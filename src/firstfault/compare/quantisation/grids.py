"""How many bits a weight was rounded to, told from its values."""

from __future__ import annotations

import math

import numpy as np

from firstfault.compare.metrics import Array

_GROUPS = (128, 64, 32, 16)  # The sizes in which quantisers share a scale along a row.
_MOST_GROUPS = 32
_MOST_LEVELS = 256
_OFF_GRID = 0.02  # Of a step.


def bits_of_integers(lowest: float, highest: float) -> int:
    """Symmetric schemes keep the levels of both signs, even where an outlier has only one."""
    peak = max(-lowest, highest)
    is_symmetric = lowest <= 0 and math.log2(peak + 1).is_integer()
    bits = math.ceil(math.log2(2 * peak + 1 if is_symmetric else highest - lowest + 1))
    return 8 if bits > 6 else max(bits, 2)


def bits_of_floats(original: Array, rounded: Array) -> int | None:
    """None unless `rounded` is `original` moved onto even steps."""
    rows, moved = (a.reshape(len(a), -1) for a in (rounded, rounded - original))
    shapes = [(1, -1), rows.shape, *((-1, n) for n in _GROUPS if rows.shape[1] % n == 0)]
    options = [(rows.reshape(shape), moved.reshape(shape)) for shape in shapes]
    for groups, gaps in (*options, (rows.T, moved.T)):
        some = range(0, len(groups), max(1, len(groups) // _MOST_GROUPS))
        found = sorted(filter(None, (_bits(groups[n], gaps[n]) for n in some)))
        if len(found) > len(some) / 2:
            return found[len(found) // 2]
    return None


def _bits(values: Array, moved: Array) -> int | None:
    levels = np.unique(values).astype(np.float64)
    if not 2 <= len(levels) <= _MOST_LEVELS or len(values) < min(_GROUPS) / 2:
        return None
    least = np.diff(levels).min()
    for step in (least, least / 2, least / 3):  # A short group may have no two neighbours.
        count = round((levels[-1] - levels[0]) / step)
        places = (levels - levels[0]) * count / (levels[-1] - levels[0])
        if count < _MOST_LEVELS and np.abs(places - places.round()).max() < _OFF_GRID:
            is_near = math.sqrt(np.square(moved).mean()) < step / 2
            lowest = round(levels[0] / step)
            return bits_of_integers(lowest, lowest + count) if is_near and count > 1 else None
    return None
