"""Whether an overflow was sudden, or the end of a long climb, and what drove the climb."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from firstfault.observations.nonfinite import Operation
from firstfault.rules.words import LARGEST

_FEWEST_REPEATS = 6
_FEWEST_LAYERS = 4
_LEAST_GROWTH = {"float16": 1e3}
_LEAST_GROWTH_OTHERWISE = 1e8


class Rung(NamedTuple):
    """One operation on the way to the overflow."""

    peak: float  # The largest magnitude that it gave; above 0.
    identity: object  # Equal for the same operation in each round of a loop.
    call: int  # Which call of its module this was.
    layer: str | None  # None where it would not count as a layer.


class Climb(NamedTuple):
    stages: tuple[tuple[str, float], ...]
    repeated: bool
    is_cell: bool  # The module is called once in each round; otherwise the loop is inside that.
    visits: int
    strongest: int  # The place of the first rung of the operation that gained most.


def find_climb(first_op: Operation, rungs: Sequence[Rung]) -> Climb | None:
    """`rungs` are in the order computed."""
    dtype = first_op.result.dtype
    # A square overflows from the root of the limit.
    if not rungs or rungs[-1].peak < LARGEST.get(dtype, math.inf) ** 0.45:
        return None
    start = min(range(len(rungs)), key=lambda n: rungs[n].peak)
    chain = rungs[start:]
    total = math.log(chain[-1].peak) - math.log(chain[0].peak)
    gains = [math.log(b.peak) - math.log(a.peak) for a, b in itertools.pairwise(chain)]
    least = _LEAST_GROWTH.get(dtype, _LEAST_GROWTH_OTHERWISE)
    if total < math.log(least) or max(gains) > 0.6 * total:
        return None
    by_operation: defaultdict[object, float] = defaultdict(float)
    for rung, gain in zip(chain[1:], gains, strict=True):
        by_operation[rung.identity] += gain
    strongest = max(by_operation, key=by_operation.__getitem__)
    visits = [rung for rung in chain if rung.identity == strongest]
    count, repeated = len(visits), len(visits) >= _FEWEST_REPEATS
    is_cell = repeated and len({rung.call for rung in visits}) == count
    if is_cell:
        stages = [(str(rung.call), rung.peak) for rung in visits]
    elif repeated:
        order = range(count, 0, -1) if first_op.backward else range(1, count + 1)
        stages = [(str(number), rung.peak) for number, rung in zip(order, visits, strict=True)]
    else:
        stages = list({rung.layer: rung.peak for rung in chain if rung.layer}.items())
        if len(stages) < _FEWEST_LAYERS:
            return None
    return Climb(tuple(stages), repeated, is_cell, count, start + chain.index(visits[0]))
