"""Whether an overflow was sudden, or the end of a long climb, and what drove the climb."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from firstfault.frameworks.torch.names import Named, Names
from firstfault.frameworks.torch.places import Place
from firstfault.frameworks.torch.provenance import Provenance
from firstfault.observations.nonfinite import Growth, Operation

_FEWEST_REPEATS = 6
_FEWEST_LAYERS = 4
_LEAST_GROWTH = {"float16": 1e3}
_LEAST_GROWTH_OTHERWISE = 1e8


class Link(NamedTuple):
    """An operation's largest result, and the link of its largest operand."""

    place: Place
    kernel: str
    peak: float
    parent: Link | None
    weight: Named | None
    depth: int


class Amplifier(NamedTuple):
    place: Place
    is_cell: bool  # Its module is called once in each round; otherwise the loop is inside that.


def growth_before(
    birth: Operation,
    last: Link | None,
    names: Names,
    calls_of: Callable[[nn.Module], int],
    provenance: Provenance,
) -> tuple[Growth, Amplifier] | None:
    chain: list[Link] = []
    while last is not None:
        if last.peak > 0:
            chain.append(last)
        last = last.parent
    chain.reverse()
    limit = torch.finfo(getattr(torch, birth.result.dtype)).max
    if not chain or chain[-1].peak < limit**0.45:  # A square overflows from the root of the limit.
        return None
    chain = chain[min(range(len(chain)), key=lambda n: chain[n].peak) :]
    total = math.log(chain[-1].peak) - math.log(chain[0].peak)
    gains = [math.log(b.peak) - math.log(a.peak) for a, b in zip(chain, chain[1:], strict=False)]  # noqa: RUF007
    if (
        total < math.log(_LEAST_GROWTH.get(birth.result.dtype, _LEAST_GROWTH_OTHERWISE))
        or max(gains) > 0.6 * total
    ):
        return None
    by_operation: Counter[object] = Counter()
    for link, gain in zip(chain[1:], gains, strict=True):
        by_operation[_identity(link)] += gain  # type: ignore[assignment]
    strongest = by_operation.most_common(1)[0][0]
    visits = [link for link in chain if _identity(link) == strongest]
    module = visits[0].place.module
    repeated = len(visits) >= _FEWEST_REPEATS
    calls = len(visits)
    is_cell = repeated and len({link.place.call for link in visits}) == len(visits)
    if is_cell and module is not None:
        stages, calls = [(str(link.place.call), link.peak) for link in visits], calls_of(module)
    elif repeated:
        order = range(calls, 0, -1) if birth.backward else range(1, calls + 1)
        stages = [(str(number), link.peak) for number, link in zip(order, visits, strict=True)]
    else:
        layers = {
            _layer(link, names): link.peak for link in chain if link.weight or not link.place.module
        }
        if len(layers) < _FEWEST_LAYERS:
            return None
        stages = list(layers.items())
    weight = visits[0].weight
    written = weight and provenance.last_write(weight.tensor)
    growth = Growth(
        stages=tuple(stages),
        repeated=repeated,
        calls=calls,
        amplifier=None if module is None else names.module(module),
        amplifier_type=None if module is None else type(module).__name__,
        location=visits[0].place.maker().location,
        weight=weight.name if weight else None,
        weight_std=weight.tensor.detach().float().std().item() if weight else None,
        weight_set_at=written.location if written else None,
    )
    return growth, Amplifier(visits[0].place, is_cell)


def _identity(link: Link) -> object:
    place = link.place
    line = place.lines[0].line if place.lines else None
    return id(place.module), line, link.kernel, link.weight and link.weight.name


def _layer(link: Link, names: Names) -> str:
    if link.weight:
        return names.module(link.weight.module)
    return f"line {link.place.lines[0].line}" if link.place.lines else link.place.op
