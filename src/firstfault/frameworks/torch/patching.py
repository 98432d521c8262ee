"""Put a wrapper in a function's place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Callee = Callable[..., Any]


def replacing(owner: Any, name: str) -> Callable[[Callee], Callee]:
    def decorate(wrapper: Callee) -> Callee:
        setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))
        return wrapper

    return decorate
