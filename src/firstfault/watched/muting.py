"""Keep what our own work prints, logs or warns of from the program's output."""

from __future__ import annotations

import sys
import warnings
from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from firstfault.watched.patches import Patches


@contextmanager
def without_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """`catch_warnings` would do, but it makes every warning that was shown once show again."""
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, quiet := ("ignore", None, category, None, 0))
    try:
        yield
    finally:
        filters.remove(quiet)


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, get_ident()

    def write(self, text: Any) -> Any:
        return len(text) if get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def without_output() -> Iterator[None]:
    """For this thread alone: the program's other threads run on, and may print."""
    patches, thread = Patches(), get_ident()
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            patches.put(sys, name, _Muted(stream))
    if logging := sys.modules.get("logging"):
        handle = logging.Logger.handle
        patches.put(logging.Logger, "handle", lambda *told: get_ident() == thread or handle(*told))
    try:
        yield
    finally:
        patches.undo()
