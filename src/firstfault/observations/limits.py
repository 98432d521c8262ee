"""What the kernel lets a process have. None stands for no limit."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    shared_bytes: int | None = None  # The size of /dev/shm.
    shared_free_bytes: int | None = None  # The least that was seen.
    open_files: int | None = None
    most_open_files: int | None = None  # The hard limit, up to which a user may raise it.
    locked_bytes: int | None = None
    most_locked_bytes: int | None = None
