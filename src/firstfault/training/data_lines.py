"""The lines that prepare and split a program's data. For a finding: this reads the source."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from firstfault.findings import Location
from firstfault.watched import sites
from firstfault.watched.origins import Origins, Spot
from firstfault.watched.source_file import name_of

_MOST_STATEMENTS = 32  # A cap on time; the data of a script is made in a dozen.
_SPLITS = re.compile(r".*split.*|Subset|randperm|permutation|choice|sample|select")
_REPEATS = re.compile(r"(?i)repeat\w*|tile|.*(re|over|up)_?sampl.*")
_REPLACING = ("replace", "replacement")
_JOINS = re.compile(r"cat|concat\w*|[vh]stack|ConcatDataset|extend|choices?|multinomial")
_ARITHMETIC = re.compile(r"rand\w*|normal|arange|linspace")
_SCALES = re.compile(r"(?i).*(normal[iu]|standard|scale|transform|prep).*|flip|cvtColor")
_SORTS = re.compile(r"sorted|sort\w*|set|difference")
_HELD_OUT = re.compile(r"(?i)(^|_)(va|val|valid|validation|te|test|dev|held|holdout|heldout)(_|$)")


def held_out_name(origins: Origins, values: Iterable[Any]) -> str | None:
    """A variable that holds one of these, if its name says that training should not see it."""
    names = [str(spot.name) for spot in filter(None, map(origins.holding, values))]
    if any("train" in name.lower() for name in names):
        return None
    return next(filter(_HELD_OUT.search, names), None)


def origins_in(files: Iterable[str]) -> Origins:
    """Outermost frames first: a helper calls every set `loader`."""
    return Origins(list(sites.frames_from(sys._getframe()))[::-1], files)


def history(origins: Origins, values: Iterable[Any], site: sites.Site | None) -> list[Spot]:
    """The expressions that led to these values, or to what this call was given. Nearest first."""
    call = origins.call_at(site) if site else None
    found: list[Spot] = []

    def add(spots: Iterable[Spot | None]) -> None:
        for spot in filter(None, spots):
            if len(found) < _MOST_STATEMENTS and all(spot.node is not s.node for s in found):
                found.append(spot)

    add([*map(origins.holding, values), call])
    for spot in found:
        for name in (node for node in ast.walk(spot.node) if isinstance(node, ast.Name)):
            add(origins.trail(Spot(spot.file, name))[1:2])
        add([origins.returned_by(spot), *_extending(origins, spot.name)])
    return found


def _extending(origins: Origins, name: str | None) -> Iterator[Spot]:
    """`rows += more` and `rows.extend(more)`."""
    for spot in origins.everywhere(ast.AugAssign | ast.Call) if name else ():
        node = spot.node
        extended = getattr(node.func, "value", None) if name_of(node) == "extend" else None
        if getattr(getattr(node, "target", extended), "id", None) == name:
            yield spot


def splits(evaluated: list[Spot], trained: list[Spot]) -> list[Location]:
    """Where each set is picked from the data, in turns."""
    own = [[s for s in spots if _splits(s.node)] for spots in (evaluated, trained)]
    order = [*own[0][:1], *own[1][:1], *own[0][1:], *own[1][1:]]
    return list(dict.fromkeys(spot.location() for spot in order))


def repeating(spots: list[Spot]) -> list[Location]:
    """Where samples are repeated."""
    return [spot.location() for spot in spots if _repeats(spot.node)]


def joining(spots: list[Spot]) -> list[Location]:
    """Where samples are put together or drawn, which may repeat some."""
    found = (s for s in spots if _calls(s.node, _JOINS) or isinstance(s.node, ast.AugAssign))
    return [spot.location() for spot in found]


def _repeats(node: Any) -> bool:
    """As `rows + rare * 3` does, which is no arithmetic where a set of samples is made."""
    parts = list(ast.walk(node))
    sums = [n for n in parts if isinstance(n, ast.BinOp | ast.AugAssign) and name_of(n) == "add"]
    terms = (total.right if isinstance(total, ast.BinOp) else total.value for total in sums)
    is_list_product = any(
        name_of(term) == "mul" and isinstance(term.left, ast.Name | ast.List | ast.ListComp)
        for term in terms
        if isinstance(term, ast.BinOp) and not _calls(node, _ARITHMETIC)
    )
    replaces = any(isinstance(n, ast.keyword) and n.arg in _REPLACING for n in parts)
    return _calls(node, _REPEATS) or replaces or is_list_product


def scalings(spots: list[Spot], others: list[Spot]) -> list[Location]:
    """Where values are rescaled, on the way to one set and not to the other."""
    own = (spot for spot in spots if all(spot.node is not other.node for other in others))
    return [spot.location() for spot in own if _scales(spot.node)]


def sortings(spots: list[Spot]) -> list[Location]:
    return [spot.location() for spot in spots if _calls(spot.node, _SORTS)]


def transforms(origins: Origins, dataset: Any, other: Any) -> list[Location]:
    """The functions that one data set holds, and another of its kind does not."""
    found = []
    for name, value in getattr(dataset, "__dict__", {}).items():
        if callable(value) and getattr(other, "__dict__", {}).get(name) is not value:
            spot = _result_of(origins, value) or origins.holding(value)
            found += [spot.location()] if spot else []
    if type(dataset) is not type(other):
        spot = _result_of(origins, vars(type(dataset)).get("__getitem__"))
        found += [spot.location()] if spot else []
    return found


def _result_of(origins: Origins, function: Any) -> Spot | None:
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    origins.include(code.co_filename)
    for node in origins.sources.nodes(code.co_filename, ast.FunctionDef | ast.Lambda):
        if node.lineno == code.co_firstlineno:
            returns = [n for n in ast.walk(node) if isinstance(n, ast.Return)]
            return Spot(code.co_filename, max(returns, key=lambda n: n.lineno, default=node))
    return None


def _splits(node: Any) -> bool:
    slices = (n for n in ast.walk(node) if isinstance(n, ast.Slice) and (n.lower or n.upper))
    return _calls(node, _SPLITS) or any(slices) or "range(" in ast.unparse(node)


def _scales(node: Any) -> bool:
    operators = (type(n.op) for n in ast.walk(node) if isinstance(n, ast.BinOp))
    return ast.Div in operators or _calls(node, _SCALES)


def _calls(node: Any, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, _called(node)))


def _called(node: Any) -> Iterator[str]:
    return (str(name_of(call)) for call in ast.walk(node) if isinstance(call, ast.Call))
