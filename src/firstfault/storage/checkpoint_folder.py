"""A folder of checkpoints, each of which is there whole or not at all."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

FORMAT = 1
LAST_CLEAN = "last-clean"
ENTRY = re.compile(r"(epoch|step)-\d+(\.\d+)?")


class CheckpointFolder:
    def __init__(self, path: str, keep: int | None) -> None:
        self._path = path
        self._keep = keep
        self._written: list[str] = []  # Nothing else is ever deleted.

    def add(self, name: str, files: Mapping[str, Callable[[BinaryIO], Any]]) -> str:
        """Returns the entry's path. Older entries go only once the new one is on the disk."""
        import shutil

        draft = os.path.join(self._path, f".{name}.{os.getpid()}.part")
        try:
            os.makedirs(draft, exist_ok=True)
            for file_name, write in files.items():
                with open(os.path.join(draft, file_name), "wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
            # Another process of the same command may have taken the name.
            names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
            paths = (os.path.join(self._path, free) for free in names)
            entry = next(path for path in paths if not os.path.lexists(path))
            os.rename(draft, entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._written.append(entry)
        while self._keep and len(self._written) > self._keep:
            oldest = self._written.pop(0)
            if os.path.isdir(oldest):
                os.rename(oldest, draft)  # So that a half-deleted entry never has an entry's name.
                shutil.rmtree(draft, ignore_errors=True)
        return entry
