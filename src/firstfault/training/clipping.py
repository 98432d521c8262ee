"""The gradient norm before clipping, from the norm after it and from what the clipping did.

Clipping by norm multiplies by a factor that its result gives away. Any other clipping is measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_EPSILON = 1e-6  # What `clip_grad_norm_` adds to the norm that it divides by.
_MOST_PARAMETERS = 100_000  # Then most are of models that were never updated.
_MOST_CALLS = 8  # On one gradient.


@dataclass(eq=False, slots=True)
class Call:
    """`norm` is a number, or a single value that is still on its device."""

    norm: Any
    limit: float | None = None  # None: `norm` is of one gradient, before any later call.


Chain = tuple[Call, ...]
Groups = dict[Chain, list[Any]]


class Clippings:
    def __init__(self, stamp: Callable[[Any], object], passes: Callable[[], int]) -> None:
        """`stamp` changes when a parameter's gradient does. `passes` counts backward passes."""
        self._stamp, self._passes = stamp, passes
        self.noted: dict[int, tuple[Chain, object, int]] = {}  # By the parameter's id.

    def so_far(self, parameters: Sequence[Any]) -> list[Chain]:
        """Before a call: the earlier ones on the same gradients."""
        if not self.noted:
            return [()] * len(parameters)
        entries = ((self.noted.get(id(parameter)), parameter) for parameter in parameters)
        return [e[0] if e and e[1] == self._stamp(parameter) else () for e, parameter in entries]

    def note(self, parameters: Sequence[Any], chains: list[Chain], calls: Iterable[Call]) -> None:
        if len(self.noted) > _MOST_PARAMETERS:
            self.noted.clear()
        noted, stamp, passes = self.noted, self._stamp, self._passes()
        for parameter, chain, call in zip(parameters, chains, calls, strict=False):
            is_known = chain and (chain[-1].limit is None or len(chain) >= _MOST_CALLS)
            noted[id(parameter)] = (chain if is_known else (*chain, call), stamp(parameter), passes)

    def take(self, parameters: Sequence[Any]) -> Groups | None:
        """By the calls that clipped them. None if something else has changed a gradient since."""
        groups: Groups = {}
        is_known, passes = True, self._passes()
        for parameter in parameters:
            chain, stamp, then = self.noted.pop(id(parameter), ((), None, passes))
            if chain and stamp != self._stamp(parameter):
                chain, is_known = (), is_known and then != passes
            groups.setdefault(chain, []).append(parameter)
        return groups if is_known else None


def calls_in(groups: Groups | None) -> list[Call]:
    return list(dict.fromkeys(call for chain in groups or () for call in chain))


def norm_before(
    groups: Groups | None, after: float, norm_of: Callable[[list[Any]], float]
) -> float | None:
    """Every call's norm must be a number by now. `norm_of` gives the present one of a group."""
    if groups is None:
        return None
    factors = {}
    for chain in groups:
        factors[chain] = 1.0
        for call in chain:
            if call.limit is not None and not (call.limit > 0 and math.isfinite(call.norm)):
                return float(call.norm)  # Nothing is left of the gradient to scale back.
            if call.limit is not None:
                factors[chain] *= min(1.0, call.limit / (call.norm + _EPSILON))
    is_measured = {chain for chain in groups if chain and chain[-1].limit is None}
    if not is_measured and len(set(factors.values())) == 1:
        return after / (next(iter(factors.values())) or math.nan)
    return math.hypot(
        *(
            (chain[-1].norm if chain in is_measured else norm_of(group))
            / (factors[chain] or math.nan)
            for chain, group in groups.items()
        )
    )
