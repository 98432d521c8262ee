"""What the user's variables lead to, and by which names. None of their code is run."""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from firstfault.training.names import is_public
from firstfault.watched import sites, trees

_DEEPEST = 4  # As in `self.loader.dataset.rng`.
_MOST_ITEMS = 64  # A longer container holds data.
_MOST_PARTS = 8  # A longer one holds a history, such as a sweep's models.
_MOST_FOUND = 20_000  # About 30 ms.
_PLAIN = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)


class Found(NamedTuple):
    """An object that one of the user's variables leads to."""

    value: Any
    name: str  # As a keyword: `nets["G"]` is `nets_G`.
    short_name: str  # Its variable, attribute or key alone.
    expression: str
    is_users: bool = True  # No library's object lies on the way to it.
    is_one_of_many: bool = False
    depth: int = 1


def variable(name: str, value: Any) -> Found:
    return Found(value, name, name, name)


def variables() -> list[Found]:
    """Of the functions that are running, outermost first. An installed program has only those."""
    frames = list(sites.frames_from(sys._getframe(1)))[::-1]
    chosen = list(filter(sites.is_users, frames)) or [
        frame for frame in frames if sites.owner(frame.f_code.co_filename) == sites.LIBRARY
    ]
    scopes = [scope for frame in chosen for scope in (frame.f_globals, sites.variables_of(frame))]
    scopes.append(getattr(sys.modules.get("__main__"), "__dict__", {}))
    pairs = {(name, id(value)): value for scope in scopes for name, value in list(scope.items())}
    return [variable(name, value) for (name, _), value in pairs.items() if is_public(name)]


def reachable(roots: Iterable[Found], leaves: Any) -> list[Found]:
    """Nearest first. An object is listed once for each thing that holds it."""
    found: list[Found] = []
    pending, opened = deque(roots), set()
    while pending:
        entry = pending.popleft()
        if is_a(entry.value, _PLAIN):
            continue
        found.append(entry)
        has_room = entry.depth < _DEEPEST and len(found) + len(pending) < _MOST_FOUND
        if has_room and id(entry.value) not in opened and not is_a(entry.value, leaves):
            opened.add(id(entry.value))
            pending += parts_of(entry)
    return found


def parts_of(holder: Found) -> Iterator[Found]:
    value, depth = holder.value, holder.depth + 1
    if (items := items_of(value, _MOST_ITEMS)) is not None:
        is_many = holder.is_one_of_many or len(items) > _MOST_PARTS
        for key, item in items.items():
            if type(key) in (str, int) and not is_a(item, _PLAIN):
                word = re.sub(r"\W", "_", str(key))
                name, expression = f"{holder.name}_{word}", f"{holder.expression}[{key!r}]"
                short_name = word if word.isidentifier() else name
                yield Found(item, name, short_name, expression, holder.is_users, is_many, depth)
        return
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return
    is_users = holder.is_users and is_users_class(type(value))
    for key, item in attributes.items():
        if is_public(key) and not is_a(item, _PLAIN):
            name, expression = f"{holder.name}_{key}", f"{holder.expression}.{key}"
            yield Found(item, name, key, expression, is_users, holder.is_one_of_many, depth)


def items_of(value: Any, most: int) -> dict[Any, Any] | None:
    """Of a dict, list or tuple. Empty if it has more than `most`."""
    if not is_a(value, (dict, list, tuple)):
        return None
    held = trees.contents(value, most)
    return dict(held if type(held) is dict else enumerate(held))


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask each proxy and lazy module for its class."""
    return issubclass(type(value), kinds)


def is_users_class(kind: type) -> bool:
    if kind is SimpleNamespace or kind.__module__ == "__main__":
        return True
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return isinstance(file, str) and sites.owner(file) == sites.USER
