"""Tell whether a file's maker still runs. The kernel frees its lock however it ends."""

from __future__ import annotations

import os
import sys
import zlib
from pathlib import Path
from typing import IO, Any


def this_host() -> str:
    """For a file's name: some shared file systems keep a lock to the machine that took it."""
    name = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def hold(file: IO[Any]) -> bool:
    """Until it is closed. False where there are no locks."""
    return _lock(file, is_owner=True) is True


def is_held(path: Path) -> bool | None:
    """None where that cannot be told."""
    try:
        with path.open("rb") as file:
            was_free = _lock(file, is_owner=False)
            # A maker that has just replaced the file holds the new one.
            is_same = os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return None
    return None if was_free is None else not (was_free and is_same)


def _lock(file: IO[Any], *, is_owner: bool) -> bool | None:
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_EX if is_owner else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
