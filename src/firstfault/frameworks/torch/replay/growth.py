"""The climb that ended in an overflow, and the module and weight that drove it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from firstfault.frameworks.torch.base.names import Named, Names
from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.observations.nonfinite import Growth, Operation
from firstfault.training.growth import Rung, find_climb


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
    first_op: Operation,
    last: Link | None,
    names: Names,
    calls_of: Callable[[nn.Module], int],
    provenance: Parameters,
) -> tuple[Growth, Amplifier] | None:
    chain: list[Link] = []
    while last is not None:
        if last.peak > 0:
            chain.append(last)
        last = last.parent
    chain.reverse()
    rungs = [Rung(k.peak, _identity(k), k.place.call, _layer(k, names)) for k in chain]
    if (climb := find_climb(first_op, rungs)) is None:
        return None
    strongest = chain[climb.strongest]
    module = strongest.place.module
    weight = strongest.weight
    written = weight and provenance.last_write(weight.tensor)
    growth = Growth(
        stages=climb.stages,
        repeated=climb.repeated,
        calls=calls_of(module) if climb.is_cell and module is not None else climb.visits,
        amplifier=None if module is None else names.module(module),
        amplifier_type=None if module is None else type(module).__name__,
        location=strongest.place.maker().location,
        weight=weight.name if weight else None,
        weight_std=weight.tensor.detach().float().std().item() if weight else None,
        weight_set_at=written.location if written else None,
    )
    return growth, Amplifier(strongest.place, climb.is_cell)


def _identity(link: Link) -> object:
    place = link.place
    line = place.lines[0].line if place.lines else None
    return id(place.module), line, link.kernel, link.weight and link.weight.name


def _layer(link: Link, names: Names) -> str | None:
    if link.weight:
        return names.module(link.weight.module)
    if link.place.module:
        return None
    return f"line {link.place.lines[0].line}" if link.place.lines else link.place.op
