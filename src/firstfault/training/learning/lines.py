"""The user's lines behind a learning rate, or behind one field of the data."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from firstfault.findings import Location
from firstfault.observations.data import Link
from firstfault.watched import expressions, sites
from firstfault.watched.origins import Origins, Spot, argument_of
from firstfault.watched.source_file import name_of

_MOST_HOPS = 4  # Into functions and data sets; a reader follows no more.
_RATE_NAMES = ("lr", "learning_rate")
_SIZES = ("len", "range", "size", "shape", "device")


def origins_at(places: Iterable[sites.Site | None]) -> Origins:
    """Without frames: the functions that set a training up may have returned long ago."""
    return Origins((), [site.code.co_filename for site in places if site])


def rate_trail(origins: Origins, created_at: sites.Site | None) -> list[Spot]:
    """From the optimizer's argument back to the number."""
    call = created_at and origins.call_at(created_at)
    given = [argument_of(call, ["params", "lr"], name) for name in _RATE_NAMES] if call else []
    start = next(filter(None, given), None)
    if start is None:  # A library builds the optimizer from its settings.
        keywords = [s for s in origins.everywhere(ast.keyword) if s.node.arg in _RATE_NAMES]
        start = Spot(keywords[0].file, keywords[0].node.value) if len(keywords) == 1 else None
    if start is None:
        return []
    trail = origins.trail(start)
    if isinstance(option := trail[0].node, ast.Attribute):  # `args.lr`
        for spot in origins.calls("add_argument"):
            flags = {
                str(getattr(a, "value", "")).strip("-").replace("-", "_") for a in spot.node.args
            }
            if option.attr in flags and (default := argument_of(spot, [], "default")):
                return [trail[0], default._replace(name=option.attr)]
    return trail


def is_swept(origins: Origins, trail: list[Spot]) -> bool:
    """Whether the value is one of several that are tried."""
    loops = {id(spot.node.iter) for spot in origins.everywhere(ast.For)}
    built = origins.everywhere(ast.ListComp | ast.DictComp | ast.GeneratorExp)
    loops |= {id(loop.iter) for spot in built for loop in spot.node.generators}
    calls = (n for spot in trail for n in ast.walk(spot.node) if isinstance(n, ast.Call))
    is_drawn = any(str(name_of(call)).startswith(("suggest", "loguniform")) for call in calls)
    return is_drawn or any(id(spot.node) in loops for spot in trail)


def field_trail(origins: Origins, start: Spot | None, field: int | str | None) -> list[Link]:
    """Back from an expression, through data sets and functions, along one of their fields."""
    trail: list[Spot] = []
    for _ in range(_MOST_HOPS):
        if start is None:
            break
        trail += origins.trail(start, _first_data)
        field = _place_in(origins, trail[-1], field)
        start = _behind(origins, trail[-1], field)
    spots = (each for spot in trail for each in _with_writes(origins, spot))
    links = {s.node.lineno: s.link() for s in spots if not isinstance(s.node, ast.Constant)}
    return list(links.values())


def of_loader(origins: Origins, site: sites.Site | None, dataset: str, field: int) -> Spot | None:
    """The expression that gives a loader's data set this field."""
    for spot in origins.everywhere(ast.ClassDef):
        if spot.node.name == dataset:
            return _returned(spot, field)
    call = site and origins.call_at(site, "DataLoader")
    given = argument_of(call, ["dataset"], "dataset") if call else None
    if given and name_of(origins.trail(given, _first_data)[-1].node) == "TensorDataset":
        return given
    makers = origins.calls(dataset)
    return (_part(makers[0], field) if len(makers) == 1 else None) or given


def of_variable(origins: Origins, name: str, used_at: sites.Site | None) -> Spot | None:
    """The variable's last use up to this line."""
    if used_at is None:
        return None
    nodes = origins.sources.nodes(file := used_at.code.co_filename, ast.Name)
    uses = [n for n in nodes if n.id == name and isinstance(n.ctx, ast.Load)]
    earlier = [node for node in uses if node.lineno <= used_at.line] or uses[:1]
    return Spot(file, earlier[-1]) if earlier else None


def factor_at(origins: Origins, scheduled_at: Location | None) -> Location | None:
    """The result of the function that the schedule on this line is given."""
    line = scheduled_at.line if scheduled_at else None
    for call in (spot for spot in origins.calls_ending("LR") if spot.node.lineno == line):
        given = argument_of(call, ["optimizer", "lr_lambda"], "lr_lambda")
        if given and isinstance(given.node, ast.Name):
            named = Spot(call.file, ast.Call(given.node, [], []))
            return (origins.returned_by(named) or origins.trail(given)[-1]).location()
    return None


def loop_around(origins: Origins, site: sites.Site | None) -> Location | None:
    """What the innermost `for` around this line runs over."""
    loops = origins.sources.nodes(site.code.co_filename, ast.For) if site else []
    around = [loop for loop in loops if site and loop.lineno <= site.line <= loop.end_lineno]
    return Spot(site.code.co_filename, around[-1].iter).location() if site and around else None


def rate_assignment(origins: Origins) -> Location | None:
    """The last `group["lr"] = ...`, or Paddle's `set_lr`."""
    stores = (s for s in origins.everywhere(ast.Subscript) if isinstance(s.node.ctx, ast.Store))
    found = [spot for spot in stores if getattr(spot.node.slice, "value", None) == "lr"]
    found = found or origins.calls("set_lr")
    return found[-1].location() if found else None


def _with_writes(origins: Origins, spot: Spot) -> list[Spot]:
    """The statements that later overwrite a part of its variable come first."""
    source, found = origins.sources.file(spot.file), []
    for write in origins.sources.nodes(spot.file, ast.Assign | ast.AugAssign) if source else ():
        target = write.targets[0] if isinstance(write, ast.Assign) else write.target
        is_part = isinstance(target, ast.Subscript) and ast.unparse(target.value) == spot.name
        if is_part and source and source.scope(write) is source.scope(spot.node):
            found.append(Spot(spot.file, write))
    return [*found[-1:], spot]


def _first_data(node: Any, reads: list[tuple[Any, Any]]) -> Any:
    """It stops at a call that takes the place of a field, and at one that is given only sizes."""
    while isinstance(node, ast.BinOp | ast.Subscript):
        node = node.left if isinstance(node, ast.BinOp) else node.value
    if isinstance(node, ast.Call):
        name = str(name_of(node))
        is_users = isinstance(node.func, ast.Name) and name not in ("DataLoader", "Subset")
        if is_users or name.startswith(("rand", "normal", "uniform", "zeros", "TensorData")):
            return None
    data = (
        chain
        for chain, _ in reads
        if not str(expressions.root_of(chain)).isupper() or _is_array(chain)
    )
    return next((chain for chain in data if getattr(chain, "attr", None) not in _SIZES), None)


def _is_array(chain: Any) -> bool:
    """`X`, unlike `SIZE`."""
    return len(str(expressions.root_of(chain))) == 1


def _place_in(origins: Origins, spot: Spot, field: int | str | None) -> int | str | None:
    """In `x, y = make()`, which of the results is followed."""
    statement = origins.sources.statement(spot.file, spot.node.lineno)
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    names = [ast.unparse(part) for part in getattr(targets[0], "elts", ())]
    return names.index(spot.name) if spot.name in names else field


def _behind(origins: Origins, spot: Spot, field: int | str | None) -> Spot | None:
    if name_of(spot.node) == "TensorDataset":
        return _part(spot, field)
    returned = origins.returned_by(spot)
    return returned and (_part(returned, field) or returned)


def _returned(dataset: Spot, field: int) -> Spot | None:
    for method in dataset.node.body:
        if getattr(method, "name", "") in ("__getitem__", "__iter__"):
            ends = (
                n for n in ast.walk(method) if isinstance(n, ast.Return | ast.Yield) and n.value
            )
            last: Any = max(ends, key=lambda node: node.lineno, default=None)
            spot = last and Spot(dataset.file, last.value)
            return spot and (_part(spot, field) or spot)
    return None


def _part(spot: Spot, field: int | str | None) -> Spot | None:
    node = spot.node
    is_data_set = isinstance(node, ast.Call) and name_of(node) == "TensorDataset"
    parts = node.args if is_data_set else getattr(node, "elts", None) or getattr(node, "values", [])
    if is_data_set and len(parts) == 1:  # Paddle's takes a list.
        parts = getattr(parts[0], "elts", parts)
    if not isinstance(field, int) or field >= len(parts) or isinstance(parts[field], ast.Starred):
        return None
    return Spot(spot.file, parts[field])
