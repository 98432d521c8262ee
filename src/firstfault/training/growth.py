"""Whether an overflow was sudden, or the end of a long climb, and what drove the climb."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from firstfault.observations.nonfinite import Growth, Operation
from firstfault.rules.words import LARGEST
from firstfault.watched import sites

_FEWEST_REPEATS = 6  # Fewer calls of one operation may be a stack of layers, and no loop.
_FEWEST_LAYERS = 4  # Three steps from layer to layer are the least that shows a trend.
_LEAST_GROWTH = {"float16": 1e3}  # Most of the five orders of magnitude that it has above 1.
_LEAST_GROWTH_OTHERWISE = 1e8  # Far beyond what the scales of healthy layers differ by.
_LARGEST_SHARE = 0.6  # An operation that makes well over half of the growth is a jump.
_HUGE = 0.45  # A square overflows from the root of the limit, and a sum of squares a bit sooner.


class Rung(NamedTuple):
    """One operation on the way to the overflow."""

    peak: float  # The largest magnitude that it gave; above 0.
    kernel: str
    site: sites.Site | None
    module: Any
    call: int  # Which call of its module this was.
    weight: str | None
    layer: str | None  # The module that holds that weight.

    @property
    def identity(self) -> object:
        """Equal for the same operation in each round of a loop."""
        return id(self.module), self.site and self.site.line, self.kernel, self.weight

    @property
    def stage(self) -> str | None:
        if self.layer or self.module is not None:
            return self.layer
        return f"line {self.site.line}" if self.site else self.kernel


class Climb(NamedTuple):
    growth: Growth  # Without the weight's figures, which an adapter adds.
    strongest: int  # The place of the first rung of the operation that gained most.
    is_cell: bool  # Its module is called once in each round; otherwise the loop is inside that.


def is_huge(peak: float, dtype: str) -> bool:
    """Whether one more product may overflow."""
    return bool(peak >= LARGEST.get(dtype, math.inf) ** _HUGE)


def find_climb(
    first_op: Operation,
    rungs: Sequence[Rung],
    name_of: Callable[[Any], str],
    calls_of: Callable[[Any], int],
) -> Climb | None:
    """`rungs` are in the order computed. The two functions take a module."""
    dtype = first_op.result.dtype
    if not rungs or not is_huge(rungs[-1].peak, dtype):
        return None
    start = min(range(len(rungs)), key=lambda n: rungs[n].peak)
    chain = rungs[start:]
    total = math.log(chain[-1].peak) - math.log(chain[0].peak)
    gains = [math.log(b.peak) - math.log(a.peak) for a, b in itertools.pairwise(chain)]
    least = _LEAST_GROWTH.get(dtype, _LEAST_GROWTH_OTHERWISE)
    if total < math.log(least) or max(gains) > _LARGEST_SHARE * total:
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
        stages = list({rung.stage: rung.peak for rung in chain if rung.stage}.items())
        if len(stages) < _FEWEST_LAYERS:
            return None
    module = visits[0].module
    growth = Growth(
        stages=tuple(stages),
        repeated=repeated,
        calls=calls_of(module) if is_cell and module is not None else count,
        amplifier=None if module is None else name_of(module),
        amplifier_type=None if module is None else type(module).__name__,
        location=sites.location_of(visits[0].site),
        weight=visits[0].weight,
    )
    return Climb(growth, start + chain.index(visits[0]), is_cell)
