"""Find, in the program's source, the line that adds to an object which was seen to grow."""

from __future__ import annotations

import ast
import linecache
import os
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from firstfault.findings import Location
from firstfault.observations.memory import Proof
from firstfault.training.memory.census import (
    ATTRIBUTE,
    ITEM,
    UNFINISHED,
    VARIABLE,
    Census,
    Held,
    users_modules,
)
from firstfault.watched import origins, sites
from firstfault.watched.source_file import SourceFile, name_of

_MOST_FILES = 200  # A cap on time; those that are running come first.
_ADDING = frozenset(
    {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait"}
)
_DROPPING = frozenset({"pop", "popleft", "popitem", "remove", "get_nowait"})
_LOOKUPS = ("get", "setdefault")
_JOINS = ("cat", "concat", "concatenate", "stack", "vstack", "sum", "mean", "array", "tensor")
_LOOPS = (ast.For, ast.While, ast.AsyncFor)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Spot(NamedTuple):
    """An expression or a statement, with the parsed file that holds it."""

    path: str
    file: SourceFile
    node: Any

    @property
    def origin(self) -> origins.Spot:
        return origins.Spot(self.path, self.node)

    def location(self) -> Location:
        return self.origin.location()

    def at(self, node: Any) -> Spot:
        return self._replace(node=node)

    @property
    def text(self) -> str:
        return self.file.text(self.node)

    @property
    def parent(self) -> Any:
        return self.file.parent(self.node)

    def enclosing(self, kinds: Any) -> Iterator[Any]:
        node = self.parent
        while node is not None:
            if isinstance(node, kinds):
                yield node
            node = self.file.parent(node)

    def is_in_running_loop(self, running: Iterable[tuple[str, int]]) -> bool:
        lines = [line for path, line in running if path == self.path]
        loops = self.enclosing(_LOOPS)
        return any(loop.lineno <= line <= loop.end_lineno for loop in loops for line in lines)


class Keeper(NamedTuple):
    spot: Spot
    target: Any  # The expression for the object.
    value: Any  # What is added, if that is one expression.
    is_carried: bool = False  # As in `total = total + loss`.


class Sources:
    def __init__(self, frames: Sequence[FrameType], codes: Iterable[str] = ()) -> None:
        self.running = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
        paths = [frame.f_code.co_filename for frame in frames if sites.is_users(frame)]
        paths += [*codes, *(vars(module).get("__file__") or "" for module in users_modules())]
        self.origins = origins.Origins(frames)
        readable = filter(
            linecache.getlines, list(dict.fromkeys(filter(None, paths)))[:_MOST_FILES]
        )
        parsed = ((path, self.origins.sources.file(path)) for path in readable)
        self._files = {path: file for path, file in parsed if file}

    @property
    def is_whole(self) -> bool:
        """Whether these lines are all that can read a variable. In a notebook, more will come."""
        return all(map(os.path.isfile, self._files)) and not self.calls(["globals", "locals"])

    def spots(self, kinds: Any, path: str | None = None) -> Iterator[Spot]:
        for own, file in self._files.items():
            if path in (None, own):
                yield from (Spot(own, file, n) for n in file.nodes() if isinstance(n, kinds))

    def statement_at(self, path: str, line: int) -> Spot | None:
        node = self.origins.sources.statement(path, line) if path in self._files else None
        return Spot(path, self._files[path], node) if node else None

    def mentions(self, held: Held) -> list[Spot]:
        """The expressions for this object, as far as names tell."""
        keys: list[str] = []
        while held.way == ITEM and held.parent:
            keys += [held.name] if type(held.name) is str else []
            held = held.parent
        if held.way not in (VARIABLE, ATTRIBUTE):
            return []
        # A buffer is written as an attribute, and kept in a dict.
        name = keys.pop() if held.name in ("_buffers", "_modules") and keys else held.name
        found = [s for s in self.spots((ast.Name, ast.Attribute)) if name_of(s.node) == name]
        found = [spot for spot in found if _may_be(spot, held)] or found
        return [whole for spot in found if (whole := _with_keys(spot, keys[::-1]))]

    def keepers(self, held: Held) -> list[Keeper]:
        """The likeliest first. For an object inside a library's, the calls of that one."""
        if held.way == UNFINISHED and held.frame:
            path, line = held.frame.f_code.co_filename, held.frame.f_lineno
            spots = self.spots((ast.ListComp, ast.DictComp), path)
            running = (s for s in spots if s.node.lineno <= line <= s.node.end_lineno)
            return [Keeper(s, None, getattr(s.node, "elt", None) or s.node.value) for s in running]
        found = [keeper for spot in self.mentions(held) for keeper in self._keepers_at(spot)]
        if not found and held.length is not None:
            for outer in reversed(held.lineage()):
                if found := [*filter(None, map(_call_of, self.mentions(outer)))]:
                    break
        return sorted(found, key=self._unlikeliness)

    def definition(self, held: Held) -> Location | None:
        stores = (s for s in self.mentions(held) if isinstance(s.node.ctx, ast.Store))
        fresh = [s for s in stores if not any(self._keepers_at(s))]
        return min(fresh, key=lambda spot: spot.node.lineno).location() if fresh else None

    def is_trimmed(self, held: Held) -> bool:
        """Whether some line drops entries one by one, or overwrites them as in a ring."""
        for spot in self.mentions(held):
            parent = spot.parent
            if isinstance(parent, ast.Attribute) and parent.attr in _DROPPING:
                return True
            if isinstance(spot.node.ctx, ast.Del) and isinstance(spot.node, ast.Subscript):
                return True
            if isinstance(parent, ast.Subscript) and parent.value is spot.node:
                is_ring = isinstance(parent.ctx, ast.Store) and issubclass(type(held.value), list)
                targets = getattr(spot.file.parent(parent), "targets", ())
                is_cut = any(spot.file.text(target) == spot.text for target in targets)
                if is_ring or is_cut or isinstance(parent.ctx, ast.Del):
                    return True
        return False

    def is_cleared(self, held: Held) -> bool:
        """Or made anew, anywhere but where it begins."""
        spots = self.mentions(held)
        stores = [spot for spot in spots if isinstance(spot.node.ctx, ast.Store)]
        is_renewed = len(stores) > 1 or any(any(spot.enclosing(_LOOPS)) for spot in stores)
        return is_renewed or any(name_of(spot.parent) == "clear" for spot in spots)

    def epoch_reading(self, held: Held, keeper: Keeper) -> Location | None:
        """A line that takes it whole between epochs: not at each batch, and not only at the end."""
        home = next(keeper.spot.enclosing((*_LOOPS, *_FUNCTIONS)), None)
        for spot in self.mentions(held):
            around = [*spot.enclosing((*_LOOPS, *_FUNCTIONS))]
            is_whole = (
                isinstance(spot.parent, ast.comprehension | ast.For)
                or name_of(spot.parent) in _JOINS
            )
            if not is_whole or home in around:
                continue
            names = [node.name for node in around if isinstance(node, ast.FunctionDef)]
            loops = [
                node for node in around if isinstance(node, _LOOPS) and node is not spot.parent
            ]
            is_called = any(any(call.enclosing(_LOOPS)) for call in self.calls(names))
            if loops or is_called or any("epoch" in name or "validation" in name for name in names):
                return spot.location()
        return None

    def leads(self, spot: Spot, expression: Any, held: Held) -> list[tuple[Location, str]]:
        """Where the variables of an expression come from."""
        function, found = next(spot.enclosing(_FUNCTIONS), None), []
        wanted = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
        stores = [
            other
            for other in self.spots(ast.Name, spot.path)
            if isinstance(other.node.ctx, ast.Store)
            and other.node.lineno < spot.node.lineno
            and next(other.enclosing(_FUNCTIONS), None) is function
            and isinstance(next(other.enclosing(ast.stmt)), ast.Assign)
        ]
        latest = {s.node.id: s for s in sorted(stores, key=lambda store: store.node.lineno)}
        for store in sorted(
            (latest[n] for n in {*wanted} & {*latest}), key=lambda s: -s.node.lineno
        ):
            if function or any(store.enclosing(_LOOPS)):
                found.append((store.location(), f"`{store.node.id}` is made here"))
        if function and {a.arg for a in function.args.args} - {"self", *latest} & {*wanted}:
            found = [*self.callers(spot, held)[:1], *found]
        for called in self.spots(ast.FunctionDef) if isinstance(expression, ast.Call) else ():
            if called.node.name == name_of(expression):
                returns = [node for node in ast.walk(called.node) if isinstance(node, ast.Return)]
                found[:0] = [(called.at(node).location(), "returned here") for node in returns[:1]]
        return found

    def callers(self, spot: Spot, held: Held) -> list[tuple[Location, str]]:
        """Of the function that holds this spot. Those on the object's owners come first."""
        function = next(spot.enclosing(ast.FunctionDef), None)
        owner = next(spot.enclosing(ast.ClassDef), None)
        if function is None:
            return []
        name = owner.name if owner and function.name == "__init__" else function.name
        owners = {link.name for link in held.lineage()}
        calls = sorted(
            self.calls([name]),
            key=lambda c: (
                name_of(getattr(c.node.func, "value", c.node)) not in owners,
                ".item()" in c.text,
            ),
        )
        return [(call.location(), "called from here") for call in calls]

    def is_looked_up(self, held: Held) -> bool:
        """As a cache is: by key, and only where it is filled. A table of results is read later."""
        reads = [spot for spot in self.mentions(held) if _use_of(spot) is not Proof.UNREAD]
        reads = [spot for spot in reads if name_of(spot.parent) not in ("clear", *_DROPPING)]
        asks = any(
            isinstance(spot.parent, ast.Compare)
            or (isinstance(spot.parent, ast.Attribute) and spot.parent.attr in _LOOKUPS)
            or (isinstance(spot.parent, ast.Subscript) and any(spot.enclosing(ast.Try)))
            for spot in reads
        )
        homes = {
            next(s.enclosing(_FUNCTIONS), None) or [None, *s.enclosing(_LOOPS)][-1] for s in reads
        }
        return asks and len(homes) == 1

    def disuse(self, held: Held) -> Proof | None:
        """Whether no line reads its entries, or none but the last."""
        named = next(link for link in reversed(held.lineage()) if link.way != ITEM)
        is_own = named.way == VARIABLE or (
            named.way == ATTRIBUTE and not _leaves(self, named.parent)
        )
        if not is_own or not (spots := self.mentions(held)):
            return None
        uses = {_use_of(spot) for spot in spots}
        return None if None in uses else Proof.TAIL if Proof.TAIL in uses else Proof.UNREAD

    def calls(self, names: Iterable[str]) -> list[Spot]:
        wanted = set(names)
        return [spot for spot in self.spots(ast.Call) if name_of(spot.node) in wanted]

    def _keepers_at(self, spot: Spot, depth: int = 1) -> Iterator[Keeper]:
        node, parent = spot.node, spot.parent
        while isinstance(parent, ast.Subscript) and parent.value is node:
            node, parent = parent, spot.file.parent(parent)
        above = spot.file.parent(parent)
        if isinstance(parent, ast.Attribute) and getattr(above, "func", None) is parent:
            if getattr(parent, "attr", "") in _ADDING:
                yield Keeper(spot.at(above), spot.node, next(reversed(above.args), None))
        elif isinstance(parent, ast.AugAssign) and parent.target is node:
            yield Keeper(spot.at(parent), spot.node, parent.value, is_carried=True)
        elif isinstance(node.ctx, ast.Store):
            statement = next(spot.enclosing(ast.stmt))
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                inner = (n for n in ast.walk(statement.value) if type(n) is type(node))
                is_carried = any(spot.file.text(n) == spot.file.text(node) for n in inner)
                if is_carried or node is not spot.node:
                    yield Keeper(spot.at(statement), spot.node, statement.value, is_carried)
        elif isinstance(parent, ast.Call | ast.keyword) and depth:
            for inner_spot in self._as_parameter(spot):
                yield from self._keepers_at(inner_spot, depth - 1)

    def _as_parameter(self, spot: Spot) -> Iterator[Spot]:
        """Its other name, in a function of the user's that it is passed to."""
        call = next(spot.enclosing(ast.Call), None)
        for function in self.spots(ast.FunctionDef):
            if call and function.node.name == name_of(call):
                names = [a.arg for a in function.node.args.args if a.arg not in ("self", "cls")]
                given = [n for n, a in zip(names, call.args, strict=False) if a is spot.node]
                given += [k.arg for k in call.keywords if k.value is spot.node]
                inner = (n for n in ast.walk(function.node) if isinstance(n, ast.Name))
                yield from (function.at(n) for n in inner if n.id in given)

    def _unlikeliness(self, keeper: Keeper) -> tuple[object, ...]:
        is_number = keeper.value is None or isinstance(keeper.value, ast.Constant)
        is_number |= name_of(keeper.value) in ("item", "float", "int", "len", "tolist")
        repeats = any(keeper.spot.enclosing((*_LOOPS, *_FUNCTIONS)))
        is_running = keeper.spot.is_in_running_loop(self.running)
        return is_number, not repeats, not is_running, keeper.spot.node.lineno


def files_behind(census: Census) -> Iterator[str]:
    """Of the user's functions and classes. In a notebook, each cell is a file."""
    for held in census.all:
        is_named = held.parent is None or issubclass(type(held.parent.value), type)
        if is_named and type(held.value) is FunctionType:
            yield held.value.__code__.co_filename


def _may_be(spot: Spot, held: Held) -> bool:
    """A name may stand for other things in other functions and classes."""
    if held.way == VARIABLE and held.frame:
        names = [getattr(node, "name", None) for node in spot.enclosing(_FUNCTIONS)]
        is_here = spot.path == held.frame.f_code.co_filename and held.frame.f_code.co_name in names
        return isinstance(spot.node, ast.Name) and is_here
    if held.way == VARIABLE:
        return name_of(getattr(spot.node, "value", spot.node)) != "self"
    assert held.parent
    if isinstance(spot.node, ast.Name):  # A closure's, a default, or in a class's body.
        return callable(held.parent.value) and not hasattr(type(held.parent.value), "forward")
    if name_of(spot.node.value) != "self" or issubclass(type(held.parent.value), type):
        return True
    classes = {kind.__name__ for kind in type(held.parent.value).__mro__}
    return any(node.name in classes for node in spot.enclosing(ast.ClassDef))


def _with_keys(spot: Spot, keys: list[str]) -> Spot | None:
    """`history["loss"]` for `history`. None where the source has another key."""
    for key in keys:
        parent = spot.parent
        if not (isinstance(parent, ast.Subscript) and parent.value is spot.node):
            break
        if isinstance(parent.slice, ast.Constant) and parent.slice.value != key:
            return None
        spot = spot.at(parent)
    return spot


def _call_of(spot: Spot) -> Keeper | None:
    """`metric(x)`, or `metric.update(x)`."""
    callee = spot.at(spot.parent) if isinstance(spot.parent, ast.Attribute) else spot
    call = callee.parent
    is_fed = getattr(call, "func", None) is callee.node and (call.args or call.keywords)
    repeats = any(spot.enclosing((*_LOOPS, *_FUNCTIONS)))
    return Keeper(spot.at(call), None, None) if is_fed and repeats else None


def _leaves(sources: Sources, owner: Held | None) -> bool:
    """Whether a library could read its attributes, or the program by other means than names."""
    if owner is None or any(sources.calls(["vars", "getattr", "asdict", "dump", "dumps", "save"])):
        return True
    return not any(s.node.name == type(owner.value).__name__ for s in sources.spots(ast.ClassDef))


def _use_of(spot: Spot) -> Proof | None:
    """None for one that may read any entry."""
    node, parent = spot.node, spot.parent
    if not isinstance(node.ctx, ast.Load) or name_of(parent) == "len":
        return Proof.UNREAD
    if isinstance(parent, ast.Attribute):
        return Proof.UNREAD if parent.attr in _ADDING - {"setdefault"} else None
    if isinstance(parent, ast.Subscript) and parent.value is node:
        above = spot.file.parent(parent)
        if isinstance(parent.ctx, ast.Store) or getattr(above, "attr", None) in _ADDING:
            return Proof.UNREAD
        index = parent.slice.lower if isinstance(parent.slice, ast.Slice) else parent.slice
        if isinstance(index, ast.UnaryOp) and isinstance(index.operand, ast.Constant):
            return Proof.TAIL
    return None
