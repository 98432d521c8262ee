"""Where inputs and labels get their orders apart, as when the names of only one are sorted.

This only says where. That the labels do not belong to their inputs has been measured by then.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

from firstfault.observations.learning import Reordering
from firstfault.training.learning.flows import Flows, Place
from firstfault.watched.origins import Origins, Spot
from firstfault.watched.source_file import name_of

_SORTS = ("sorted", "sort", "sort_values", "sort_index", "argsort")
_LISTINGS = ("listdir", "glob", "iglob", "rglob", "iterdir", "scandir")
_SHUFFLES = ("shuffle", "permutation", "randperm", "sample")
_LISTS = (list, tuple, dict)
_FEWEST_NAMES = 32  # Fewer are classes or columns, and not samples.
_MOST_NAMES = 4096  # A cap on time.

Start = tuple[Spot, Place]


class _Order(NamedTuple):
    """A call that gives one of the two an order, and not the other."""

    spot: Spot
    side: list[Spot]
    given: list[Any] | None  # The names before it, and after it, if the program still has them.
    result: list[Any] | None

    @property
    def call(self) -> str:
        return str(name_of(self.spot.node))

    @property
    def names(self) -> list[Any] | None:
        return self.result or (self.given and sorted(self.given))


def parted_orders(
    origins: Origins, inputs: Start, labels: Start, datasets: Sequence[Any] = ()
) -> list[Reordering]:
    flows = Flows(origins)
    sides = [flows.into(*start, only_order=True) for start in (inputs, labels)]
    ours, theirs = (
        _own_order(origins, flows, side, other, datasets)
        for side, other in zip(sides, reversed(sides), strict=True)
    )
    sign = _sign(ours or theirs) if ours or theirs else None
    if ours and theirs and ours.call in _SORTS and theirs.call in _SORTS:
        sign = _disagreement(ours, theirs)  # Sorting both is how two folders are usually paired.
    if sign is None:
        return []
    roles = ("the inputs", "the labels")
    pairs = zip((ours, theirs), roles, reversed(roles), strict=True)
    return [
        Reordering(own.spot.link(), name, partner, sign, is_random=own.call in _SHUFFLES)
        for own, name, partner in pairs
        if own
    ]


def _own_order(
    origins: Origins, flows: Flows, side: list[Spot], other: list[Spot], datasets: Sequence[Any]
) -> _Order | None:
    """The last one that it gets: a sort makes the order of a listing count for nothing."""
    shared = {id(spot.node) for spot in other}
    calls = [spot for spot in side if isinstance(spot.node, ast.Call)]
    is_sorted = any(name_of(spot.node) in _SORTS for spot in calls)
    for spot in (spot for spot in calls if id(spot.node) not in shared):
        node, name = spot.node, name_of(spot.node)
        subject = node.args[0] if node.args else getattr(node.func, "value", node)
        if name in _SHUFFLES[:3] or any(keyword.arg == "frac" for keyword in node.keywords):
            return _Order(spot, side, None, None)
        has_key = any(keyword.arg == "key" for keyword in node.keywords)
        is_of_kinds = isinstance(subject, ast.SetComp) or name_of(subject) in ("set", "unique")
        is_sort = name in _SORTS and not (has_key or is_of_kinds)
        if is_sort or (name in _LISTINGS and not is_sorted):
            is_in_place = name == "sort" and not node.args
            targets = [subject] if is_in_place else _targets(flows, spot)
            result = _names(origins, Spot(spot.file, targets[0]), datasets) if targets else None
            is_kept = is_sort and not (targets and ast.unparse(targets[0]) == ast.unparse(subject))
            given = _names(origins, Spot(spot.file, subject), datasets) if is_kept else None
            order = _Order(spot, side, given, result)
            if order.names is None or len(order.names) >= _FEWEST_NAMES:
                return order
    return None


def _targets(flows: Flows, spot: Spot) -> Sequence[Any]:
    """What its result is assigned to, as it is or as a list."""
    others = (
        n for n in flows.around(spot) if not (isinstance(n, ast.IfExp) or name_of(n) == "list")
    )
    return getattr(next(others), "targets", ())


def _names(origins: Origins, spot: Spot, datasets: Sequence[Any]) -> list[Any] | None:
    node = spot.node.func.value if name_of(spot.node) in ("keys", "items") else spot.node
    held = (getattr(each, "__dict__", {}).get(getattr(node, "attr", "")) for each in datasets)
    value: Any
    for value in (origins.value(Spot(spot.file, node)), *held):
        if any(type(value) is kind for kind in _LISTS) and 0 < len(value) <= _MOST_NAMES:
            names = [str(name) if isinstance(name, PurePath) else name for name in value]
            if {type(name) for name in names} in ({str}, {int}):
                return names
    return None


def _sign(order: _Order | None) -> str | None:
    """What the names show. Empty if they show nothing, and None if their order is harmless."""
    names = order and order.names
    if not (order and names):
        return ""
    early = next((pair for pair in pairwise(names) if _is_early(*pair)), None)
    if early:
        how = "Sorted as text" if order.call in _SORTS else "In that listing"
        return f"{how}, `{_short(early[0])}` comes before `{_short(early[1])}`."
    is_listed = any(name_of(spot.node) in _LISTINGS for spot in order.side)
    if order.given and not is_listed:
        moved = sum(one != other for one, other in zip(order.given, names, strict=False))
        return f"The sort moves {moved} of the {len(names)} names." if moved else None
    return None if _numbers(names[0]) else ""


def _disagreement(one: _Order, other: _Order) -> str | None:
    if not (one.names and other.names):
        return None
    ours, theirs = ([_numbers(name)[-1:] for name in order.names or ()] for order in (one, other))
    if sorted(ours) != sorted(theirs) or ours == theirs:
        return None
    at = next(n for n, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1])
    return f"That pairs `{_short(one.names[at])}` with `{_short(other.names[at])}`."


def _is_early(name: Any, following: Any) -> bool:
    """As `plot10` is before `plot2`."""
    is_alike = re.sub(r"\d+", "", str(name)) == re.sub(r"\d+", "", str(following))
    return is_alike and _numbers(name) > _numbers(following)


def _numbers(name: Any) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", _short(name))]


def _short(name: Any) -> str:
    return PurePath(str(name)).name
