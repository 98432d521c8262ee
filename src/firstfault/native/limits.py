"""Read a process's limits. It opens no file, as there may be no descriptor left."""

from __future__ import annotations

import os
from functools import partial

from firstfault.observations.limits import Limits

try:
    import resource
except ImportError:  # Windows.
    resource = None  # type: ignore[assignment]


def shared_memory() -> tuple[int | None, int | None]:
    """The size of /dev/shm, and how much of it is free."""
    try:
        state = os.statvfs("/dev/shm")
    except (AttributeError, OSError):
        return None, None
    size = state.f_blocks * state.f_frsize
    return (size, state.f_bavail * state.f_frsize) if size else (None, None)


def these_limits(pid: int | None = None) -> Limits:
    """Another process's can be read on Linux only."""
    if resource is None:
        return Limits()
    read = partial(resource.prlimit, pid) if pid else resource.getrlimit
    size, free = shared_memory()
    files, locked = (
        [None if limit == resource.RLIM_INFINITY else limit for limit in read(kind)]
        for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)
    )
    return Limits(
        shared_bytes=size,
        shared_free_bytes=free,
        open_files=files[0],
        most_open_files=files[1],
        locked_bytes=locked[0],
        most_locked_bytes=locked[1],
    )
