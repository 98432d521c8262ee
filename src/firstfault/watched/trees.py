"""Change the tensors in a call's arguments or its result, and keep the containers as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def mapped(value: Any, change: Callable[[Any], Any], kind: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(mapped(item, change, kind) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(mapped(item, change, kind) for item in value))
    if type(value) is dict:
        return {key: mapped(item, change, kind) for key, item in value.items()}
    return value
