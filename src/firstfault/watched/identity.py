"""A weak map that never hashes or compares its keys: users' classes may define either."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class IdentityMap(Generic[Value]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def put(self, key: object, value: Value) -> Value:
        entries, number = self._entries, id(key)
        # No function of ours: it may be called inside compiled code, and be compiled too.
        entries[number] = (weakref.ref(key, partial(entries.pop, number)), value)
        return value

    def items(self) -> Iterator[tuple[Any, Value]]:
        alive = ((ref(), value) for ref, value in list(self._entries.values()))
        return (item for item in alive if item[0] is not None)

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
