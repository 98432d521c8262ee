"""Every expression of the user's that one field of the data may be made from.

`Origins.trail` follows one chain, and stops where the source allows two. This follows them all, so
it can say that something has no part in a field.
"""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterator
from typing import Any

from firstfault.watched.origins import Origins, Spot, argument_of
from firstfault.watched.source_file import binds, name_of

Place = tuple[int, ...]  # In nested tuples, from the outside.
_Part = tuple[Spot, Place]

_MOST_PARTS = 2000  # A cap on time; a script's data is made by some hundred expressions.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ZIPPING = ("zip", "TensorDataset")
_HANDING_ON = ("DataLoader", "Subset", "random_split", "iter", "next", "list", "tqdm", "cycle")
_FILLING = ("append", "extend", "insert", "add", "update")
_IN_PLACE = ("sort", "reverse", "shuffle")
_SIZES = ("len", "shape", "size", "dtype", "device")


class Flows:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._classes = origins.everywhere(ast.ClassDef)
        self._functions = origins.everywhere(_FUNCTIONS)
        self._calls = origins.everywhere(ast.Call)
        self._statements = origins.everywhere(ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For)

    def into(self, start: Spot, place: Place = (), *, only_order: bool = False) -> list[Spot]:
        """The nearest first. With `only_order`, what a value is merely looked up in is left out."""
        pending, seen = deque([(start, place)]), dict[tuple[int, Place], Spot]()
        while pending and len(seen) < _MOST_PARTS:
            spot, place = pending.popleft()
            if (id(spot.node), place) not in seen and len(place) < 4:
                seen[id(spot.node), place] = spot
                pending += self._parts(spot, place, only_order)
        return list({id(spot.node): spot for spot in seen.values()}.values())

    def around(self, spot: Spot) -> Iterator[Any]:
        """The nodes that hold it, from the inside."""
        source, node = self._origins.sources.file(spot.file), spot.node
        while source and (node := source.parent(node)):
            yield node

    def _parts(self, spot: Spot, place: Place, only_order: bool) -> Iterator[_Part]:
        node, parts = spot.node, list[tuple[Any, Place]]()
        if isinstance(node, ast.Name) or _is_own(node):
            yield from self._definitions(spot, place)
        elif isinstance(node, ast.Call):
            if called := [*self._results(node, place)]:
                yield from called
            else:
                parts = _arguments(node, place, only_order)
        elif isinstance(node, ast.Tuple) and place and place[0] < len(node.elts):
            parts = [(node.elts[place[0]], place[1:])]
        elif isinstance(node, ast.Subscript):
            index = getattr(node.slice, "value", None)
            is_field = isinstance(node.slice, ast.Constant) and type(index) is int and index >= 0
            parts = [(node.value, (index, *place) if is_field else place), (node.slice, ())]  # type: ignore[arg-type]
        elif isinstance(node, ast.ListComp | ast.GeneratorExp):
            parts = [(node.elt, place), *((loop.iter, place) for loop in node.generators)]
        elif isinstance(node, ast.Attribute) and node.attr in _SIZES:
            return
        elif not (only_order and isinstance(node, ast.DictComp) and _numbers_names(node)):
            children = ast.iter_child_nodes(node)
            own = (c.iter if isinstance(c, ast.comprehension) else c for c in children)
            parts = [(child, ()) for child in own if isinstance(child, ast.expr)]
        yield from ((Spot(spot.file, part), at) for part, at in parts)

    def _results(self, call: Any, place: Place) -> Iterator[_Part]:
        """What the user's function returns, or the items of the user's data set."""
        name = name_of(call) if isinstance(call.func, ast.Name) or _is_own(call.func) else None
        bodies = [spot for spot in self._functions if spot.node.name == name]
        for spot in (spot for spot in self._classes if spot.node.name == name):
            methods = (n for n in spot.node.body if isinstance(n, _FUNCTIONS))
            bodies += [Spot(spot.file, n) for n in methods if n.name in ("__getitem__", "__iter__")]
        for body in bodies:
            for end in ast.walk(body.node):
                if isinstance(end, ast.Return | ast.Yield) and end.value:
                    yield Spot(body.file, end.value), place

    def _definitions(self, use: Spot, place: Place) -> Iterator[_Part]:
        text = ast.unparse(use.node)
        for around in self.around(use):  # A comprehension's variable is its own.
            for loop in getattr(around, "generators", ()):
                if (at := _place_of(text, loop.target)) is not None:
                    yield Spot(use.file, loop.iter), (*at, *place)
                    return
        home = self._home(use)
        for spot in self._statements:
            node = spot.node
            for target in getattr(node, "targets", None) or [node.target]:
                value = node.iter if isinstance(node, ast.For) else node.value
                is_filled = isinstance(target, ast.Subscript)
                named = target.value if is_filled else target
                at = _place_of(text, named)
                if value and at is not None and self._home(Spot(spot.file, named), text) is home:
                    yield Spot(spot.file, value, text), (*at, *place)
                    yield from self._loops(spot) if is_filled else ()
        for spot in self._calls:
            call, name = spot.node, name_of(spot.node)
            owner = getattr(call.func, "value", None)
            changed = call.args[0] if name == "shuffle" and call.args else owner
            is_it = name in (*_FILLING, *_IN_PLACE) and changed and ast.unparse(changed) == text
            if is_it and self._home(Spot(spot.file, changed)) is home:
                if name in _IN_PLACE:
                    yield spot._replace(name=text), ()
                else:
                    yield from ((Spot(spot.file, given), place) for given in call.args[-1:])
                    yield from self._loops(spot)
        if isinstance(home, _FUNCTIONS):
            yield from ((given, place) for given in self._passed(Spot(use.file, home), text))

    def _loops(self, spot: Spot) -> Iterator[_Part]:
        """They give its order to a list that is filled inside them."""
        loops = (node for node in self.around(spot) if isinstance(node, ast.For))
        return ((Spot(spot.file, loop.iter), ()) for loop in loops)

    def _home(self, spot: Spot, name: str | None = None) -> Any:
        """The function or class that a variable belongs to; None for a global."""
        name = name or ast.unparse(spot.node)
        for node in self.around(spot):
            if name.startswith("self."):
                if isinstance(node, ast.ClassDef):
                    return node
            elif isinstance(node, _FUNCTIONS) and (binds(node, name) or name in _parameters(node)):
                return node
        return None

    def _passed(self, function: Spot, name: str) -> Iterator[Spot]:
        node, owner = function.node, next(self.around(function))
        called = getattr(owner, "name", "") if node.name == "__init__" else node.name
        parameters = [p for p in _parameters(node) if p not in ("self", "cls")]
        calls = (spot for spot in self._calls if name_of(spot.node) == called)
        return filter(None, (argument_of(call, parameters, name) for call in calls))


def _arguments(call: Any, place: Place, only_order: bool) -> list[tuple[Any, Place]]:
    name, owner = name_of(call), getattr(call.func, "value", None)
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    if name in _SIZES or not (given or owner):
        return []
    if name in _ZIPPING and place and given:
        if isinstance(given[0], ast.Starred):
            return [(given[0].value, place)]
        return [(part, place[1:]) for part in given[place[0] :][:1]]
    if name == "enumerate" and place:
        return [(given[0], place[1:] if place[0] else ())]
    if name == "random_split":  # Each of its results has the same fields.
        return [(given[0], place[1:] if len(place) > 1 else place)]
    if name in _HANDING_ON and given:
        return [(given[0], place)]
    is_lookup = only_order and name in ("index", "get", "transform")
    return [(part, ()) for part in (*given, *([owner] if owner and not is_lookup else []))]


def _numbers_names(node: Any) -> bool:
    return any(name_of(loop.iter) == "enumerate" for loop in node.generators)


def _place_of(name: str, target: Any) -> Place | None:
    if not isinstance(target, ast.Tuple | ast.List):
        return () if ast.unparse(target) == name else None
    places = ((n, _place_of(name, part)) for n, part in enumerate(target.elts))
    return next(((n, *inner) for n, inner in places if inner is not None), None)


def _parameters(function: Any) -> list[str]:
    own = function.args
    return [argument.arg for argument in (*own.posonlyargs, *own.args, *own.kwonlyargs)]


def _is_own(node: Any) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
