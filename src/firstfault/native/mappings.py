"""The files that this process has mapped."""

from __future__ import annotations

import os


def mapped_files() -> list[str]:
    try:
        with open("/proc/self/maps", "rb") as maps:
            paths = (line.partition(b" /")[2].rstrip(b"\n") for line in maps)
            return ["/" + os.fsdecode(path) for path in dict.fromkeys(paths) if path]
    except OSError:
        return []
