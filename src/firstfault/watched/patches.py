"""Every change that we make to a framework, so that all can be taken off at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Callee = Callable[..., Any]
_INHERITED = object()


def with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from with_subclasses(subclass)


class Patches:
    def __init__(self) -> None:
        self._entries: list[tuple[Any, Any, str, Any, Any]] = []

    def put(self, owner: Any, name: str, ours: Any) -> None:
        namespace = vars(owner)
        self._entries.append((owner, namespace, name, namespace.get(name, _INHERITED), ours))
        setattr(owner, name, ours)

    def wrap(self, owner: Any, name: str, make: Callable[[Callee], Callee]) -> None:
        original = getattr(owner, name)
        self.put(owner, name, functools.wraps(original)(make(original)))

    def has(self, owner: Any, name: str) -> bool:
        return any(entry[0] is owner and entry[2] == name for entry in self._entries)

    def undo(self) -> None:
        self._take_off()
        self._entries.clear()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        taken = self._take_off()
        try:
            yield
        finally:
            for owner, _, name, _, ours in reversed(taken if self._entries else []):
                setattr(owner, name, ours)

    def _take_off(self) -> list[tuple[Any, Any, str, Any, Any]]:
        """A patch that the program has laid over ours stays, and ours under it."""
        taken = []
        for entry in reversed(self._entries):
            owner, namespace, name, original, ours = entry
            if namespace.get(name) is ours:
                taken.append(entry)
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
        return taken
