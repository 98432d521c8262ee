"""What `firstfault diff` asks of a program, and the files through which the two speak."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from firstfault.watched.channel import is_running

ROWS, TRACE, KEPT = ".rows", ".trace", ".values"  # Of each process.
LIMIT, PROBLEM = "limit", "problem"
_POLL_S = 0.003


class Plan(NamedTuple):
    # The updates to trace, counted over all optimizers. Each begins where the last one ends.
    traced: Sequence[int] = ()
    rank: int = 0  # The one that is traced.
    moved: Sequence[str] = ()  # A working tree, and the checkout that stands in for it.


def wait_for_turn(folder: str, launcher: int, updates: int) -> int:
    """Returns a limit above so many updates, or ends the process without running its clean-up.

    That would save a half-trained model over a finished one.
    """
    while True:
        try:
            with open(os.path.join(folder, LIMIT)) as file:
                limit = int(file.read())
        except (OSError, ValueError):
            limit = -1
        if limit > updates:
            return limit
        if limit < 0 or not is_running(launcher):
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            os._exit(0)
        time.sleep(_POLL_S)


def move_imports(tree: str, checkout: str) -> None:
    """An editable install would give the earlier commit today's package."""
    for place, entry in enumerate(sys.path):
        if (inside := os.path.relpath(os.path.realpath(entry), tree)).split(os.sep)[0] != "..":
            moved = os.path.normpath(os.path.join(checkout, inside))
            if os.path.realpath(moved) == moved and os.path.isdir(moved):
                sys.path[place] = moved
