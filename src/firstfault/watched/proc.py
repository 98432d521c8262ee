"""What the system tells of a process, and of its memory."""

from __future__ import annotations

import mmap
import os
import sys


def read(path: str) -> bytes:
    """Empty if it is not there. `files` would add to the start-up of every watched process."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def stat_fields(pid: int) -> list[bytes]:
    """Those after the process's name, which may hold spaces. Empty once it is gone."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def resident_bytes(pid: int | None = None) -> int:
    """Memory in use now; without /proc, this process's peak; failing that, 0."""
    if pages := read(f"/proc/{pid or 'self'}/statm").split():
        return int(pages[1]) * mmap.PAGESIZE
    if pid is not None or os.name != "posix":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def available_bytes() -> int:
    """Memory that could be used without swapping; 0 where that is not known."""
    words = read("/proc/meminfo").partition(b"MemAvailable:")[2].split()
    return int(words[0]) * 1024 if words else 0


def address_space_limit() -> int | None:
    """What `ulimit -v` or the program itself has set."""
    if os.name != "posix":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit
