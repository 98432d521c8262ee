"""One process's trace, as lines of JSON in a temporary folder. `diff/traces.py` reads it."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from firstfault.files import left_behind
from firstfault.training.diffing.plan import PROBLEM, TRACE
from firstfault.watched import sites
from firstfault.watched.process import Shield

_MOST_CALLERS = 6  # Lines of the user's that led to one operation.


class Log:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.shield = Shield(self._give_up)
        self.has_failed = False
        self._size = 0  # Of the trace. A parent may have written more since a fork.
        self.is_busy = False  # Whatever runs now is ours, or is recorded as a whole.
        self.restart()

    def restart(self, *, keeps_trace: bool = False) -> None:
        """In a fork too."""
        earlier = left_behind(self.stem + TRACE) if keeps_trace else b""
        self.stem: str = os.path.join(self._folder, f"{time.time_ns()}-{os.getpid()}")
        self.thread = threading.get_ident()
        self._files: dict[str, int] = {}
        if keeps_trace:
            self.append(TRACE, earlier[: self._size].decode())
        else:
            self._size = 0

    def write(self, kind: str, /, **fields: Any) -> None:
        line = json.dumps([kind, fields], separators=(",", ":")) + "\n"
        self._size += len(line)
        self.append(TRACE, line)

    def append(self, suffix: str, line: str) -> None:
        """Unbuffered: a worker ends without a word."""
        if suffix not in self._files:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._files[suffix] = os.open(self.stem + suffix, flags, 0o600)
        os.write(self._files[suffix], line.encode())

    @contextmanager
    def busy(self) -> Iterator[None]:
        was_busy, self.is_busy = self.is_busy, True
        try:
            with self.shield:
                yield
        finally:
            self.is_busy = was_busy

    def tell(self, problem: str) -> None:
        with open(os.path.join(self._folder, PROBLEM), "a", errors="replace") as file:
            file.write(problem + "\n")

    def _give_up(self, error: Exception) -> None:
        import traceback

        if not self.has_failed:
            self.has_failed = True
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(last.filename)}:{last.lineno}"
            self.tell(f"firstfault failed with {type(error).__name__} at {place}: {error}")


def users_lines(frame: FrameType | None) -> list[sites.Span]:
    """Innermost first."""
    own = filter(sites.is_users, sites.frames_from(frame))
    return [sites.site_of(each).span() for each, _ in zip(own, range(_MOST_CALLERS), strict=False)]
