"""A folder of checkpoints, each of which is there whole or not at all."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from firstfault.errors import UsageError
from firstfault.files import MIB, read_versioned

FORMAT = 3
SUMMARY = "checkpoint.json"
LAST_CLEAN = "last-clean"
DRAFT = "draft-"  # It sorts before the others, so a script that takes the last never gets one.
ENTRY = re.compile(r"(epoch|step)-\d+(\.\d+)?")
_LAST_CLEAN = re.compile(rf"{LAST_CLEAN}(-\d+)?")
_LARGEST_SUMMARY_BYTES = 64 * MIB

# For each file, what writes it; or the path of one to link to, which may be in the same entry.
Files = Mapping[str, Callable[[BinaryIO], Any] | str]


class CheckpointFolder:
    def __init__(self, path: str, keep: int | None = None, separator: str = ".") -> None:
        self.path = os.path.abspath(path)
        self._keep = keep
        self._separator = separator
        self._copy = 1  # Once a name was taken, all our entries carry a number.
        self._written: list[str] = []  # Nothing else is ever deleted.

    def add(self, name: str, files: Files, *, replacing: str | None = None) -> str:
        """Returns the entry's path. Older entries go only once the new one is on the disk."""
        import shutil

        draft = self._hidden(name)
        is_needed = any(
            isinstance(s, str) and s.startswith(f"{replacing}{os.sep}") for s in files.values()
        )
        if replacing and os.path.basename(replacing).startswith(DRAFT) and not is_needed:
            shutil.rmtree(replacing, ignore_errors=True)  # Or the disk must hold one copy more.
        try:
            for file_name, source in files.items():
                path = os.path.join(draft, file_name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if isinstance(source, str):
                    _link(os.path.join(draft, source), path)
                    continue
                with open(path, "wb") as file:
                    source(file)
                    file.flush()
                    os.fsync(file.fileno())
            return self.move(draft, name, replacing=replacing)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def move(self, source: str, name: str, *, replacing: str | None = None) -> str:
        import shutil

        trash = self._hidden("old")  # So that a half-deleted entry never has an entry's name.

        def discard(entry: str) -> None:
            with suppress(ValueError):
                self._written.remove(entry)
            shutil.rmtree(trash, ignore_errors=True)
            with suppress(FileNotFoundError):
                os.rename(entry, trash)

        if replacing:
            discard(replacing)
        os.rename(source, entry := self._free(name))
        if not name.startswith(DRAFT):
            self._written.append(entry)
        while self._keep and len(self._written) > self._keep:
            discard(self._written[0])
        shutil.rmtree(trash, ignore_errors=True)
        return entry

    def _hidden(self, name: str) -> str:
        return os.path.join(self.path, f".{name}.{os.urandom(4).hex()}.part")

    def _free(self, name: str) -> str:
        """An earlier attempt, or another process of the same command, may have taken the name."""
        for copy in itertools.count(self._copy):
            path = os.path.join(self.path, f"{name}{self._separator}{copy}" if copy > 1 else name)
            if not os.path.lexists(path):
                break
        if not name.startswith(DRAFT):
            self._copy = copy
        return path


def _link(source: str, path: str) -> None:
    import shutil

    if os.path.isdir(source):
        shutil.copytree(source, path, copy_function=_link)
        return
    try:
        os.link(source, path)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, path)


def summary_writer(fields: Mapping[str, Any]) -> Callable[[BinaryIO], Any]:
    return lambda file: file.write(json.dumps(fields, indent=2).encode())


def read_summary(entry: str) -> dict[str, Any]:
    """Raises ValueError for any but a checkpoint's."""
    file, kind = Path(entry, SUMMARY), "a firstfault checkpoint"
    try:
        summary: dict[str, Any] = read_versioned(
            file, kind, "format", FORMAT, _LARGEST_SUMMARY_BYTES
        )
    except UsageError as error:
        raise ValueError(str(error)) from None
    summary = {"attempt": 0, "epochs": None, **summary}
    kinds: dict[str, Any] = {"updates": int, "attempt": int, "epochs": int | None}
    for key, wanted in {**kinds, "weights": list, "optimizers": list}.items():
        if not isinstance(summary.get(key), wanted):
            raise ValueError(f"{file} is not {kind}: `{key}` is missing or wrong")
    return summary


def _entries(folder: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in filter(pattern.fullmatch, os.listdir(folder) if os.path.isdir(folder) else ()):
        with suppress(ValueError):  # Somebody else's folder.
            yield os.path.join(folder, name), read_summary(os.path.join(folder, name))


def next_attempt(folder: str) -> int:
    """The clocks of two nodes may differ, so runs that share a folder number themselves."""
    return 1 + max((int(summary["attempt"]) for _, summary in _entries(folder, ENTRY)), default=0)


def latest(folder: str) -> str | None:
    """The folder itself, if it is a checkpoint; or the last one of the last attempt in it."""
    if os.path.lexists(os.path.join(folder, SUMMARY)):
        return folder
    if entries := dict(_entries(folder, ENTRY)):
        return max(entries, key=lambda e: (entries[e]["attempt"], entries[e]["updates"], e))
    return max(dict(_entries(folder, _LAST_CLEAN)), key=lambda e: (len(e), e), default=None)
