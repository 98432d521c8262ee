"""Put a wrapper in a function's place, in a way that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from firstfault.watched.patches import Callee, Patches

__all__ = ["Callee", "patches", "put", "replacing", "undoing"]

patches = Patches()
put = patches.put
undoing = ExitStack()  # The patches, and all else that ends when the watching does.


def replacing(owner: Any, name: str) -> Callable[[Callee], Callee]:
    def decorate(wrapper: Callee) -> Callee:
        patches.wrap(owner, name, lambda _: wrapper)
        return wrapper

    return decorate
