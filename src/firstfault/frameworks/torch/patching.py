"""Put a wrapper in a function's place, and take all of them off again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

Callee = Callable[..., Any]

undoing = ExitStack()
_INHERITED = object()
_in_place: dict[tuple[int, str], object] = {}


def put(owner: Any, name: str, value: object) -> None:
    undoing.callback(_take_off, owner, name, value, vars(owner).get(name, _INHERITED))
    setattr(owner, name, value)
    _in_place[id(owner), name] = value


def is_patched(owner: Any, name: str) -> bool:
    return (id(owner), name) in _in_place


def replacing(owner: Any, name: str) -> Callable[[Callee], Callee]:
    def decorate(wrapper: Callee) -> Callee:
        put(owner, name, functools.wraps(getattr(owner, name))(wrapper))
        return wrapper

    return decorate


def _take_off(owner: Any, name: str, value: object, original: object) -> None:
    _in_place.pop((id(owner), name), None)
    if vars(owner).get(name) is not value:
        return  # Another library has wrapped ours, which now only calls through.
    if original is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
