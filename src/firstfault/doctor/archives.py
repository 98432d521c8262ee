"""Unpack the libraries of JARs and wheels into a scratch folder, within limits."""

from __future__ import annotations

import os
import stat
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from firstfault.doctor.elf import LIBRARY_NAME, MAGIC

WHEEL = ".whl"
SUFFIXES = (".jar", ".war", ".ear", ".zip", WHEEL)
MOST_BYTES = 8 * 2**30  # Unpacked, over all archives.
MOST_MEMBERS = 200_000  # In one archive.
DEEPEST = 3  # An archive in an archive in an archive.
_CHUNK = 2**20
_LONGEST_LINK = 4096
_WHEEL_SCHEMES = {"purelib": "", "platlib": "", "data": "../../..", "scripts": "../../../bin"}


@dataclass
class Unpacked:
    label: str  # Such as `app.jar!/lib/native.jar`.
    folder: str
    is_wheel: bool
    files: dict[str, str] = field(default_factory=dict)  # Each one's label, by its scratch path.


class Unpacker:
    def __init__(self, scratch: str, on_corrupt: Callable[[str, str], None]) -> None:
        self.gaps: list[str] = []
        self._scratch = scratch
        self._on_corrupt = on_corrupt
        self._bytes_left = MOST_BYTES
        self._count = 0
        self._projects: Counter[str] = Counter()

    def unpack(self, path: str, label: str, depth: int = 1) -> Iterator[Unpacked]:
        """The archive, and then those inside it."""
        self._count += 1
        is_wheel = label.lower().endswith(WHEEL)
        folder = self._site(label) if is_wheel else os.path.join(self._scratch, str(self._count))
        unpacked = Unpacked(label, folder, is_wheel)
        try:
            archive = zipfile.ZipFile(path)
        except Exception as error:  # A damaged archive can raise nearly anything.
            self._on_corrupt(label, f"cannot be opened as an archive ({_reason(error)})")
            return
        with archive:
            members = archive.infolist()
            if len(members) > MOST_MEMBERS:
                self.gaps.append(f"{label} after its first {MOST_MEMBERS:,} members")
            for member in members[:MOST_MEMBERS]:
                if _is_wanted(member.filename, is_wheel):
                    self._extract(archive, member, unpacked, is_wheel)
        yield unpacked
        for inner in [file for file in unpacked.files if file.lower().endswith(SUFFIXES)]:
            if depth < DEEPEST:
                yield from self.unpack(inner, unpacked.files[inner], depth + 1)
            else:
                self.gaps.append(f"{unpacked.files[inner]}, nested over {DEEPEST} archives deep")

    def _site(self, wheel: str) -> str:
        """Wheels are laid out as if installed together, since run paths lead from one to another.

        A second build of one project goes elsewhere.
        """
        project = os.path.basename(wheel).partition("-")[0]
        self._projects[project] += 1
        prefix = f"wheels-{self._projects[project]}"
        return os.path.join(self._scratch, prefix, "lib", "python3", "site-packages")

    def _extract(
        self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, into: Unpacked, is_wheel: bool
    ) -> None:
        label = f"{into.label}!/{member.filename}"
        target = _destination(member.filename, into.folder, is_wheel)
        if target is None:
            self.gaps.append(f"{label}, whose name leads out of the archive")
            return
        if member.file_size > self._bytes_left:
            self.gaps.append(f"{label}, as over {MOST_BYTES // 2**30} GiB would be unpacked")
            return
        try:
            with archive.open(member) as source:
                chunk = source.read(_CHUNK)
                name = os.path.basename(target)
                if "." not in name and name != "METADATA" and not chunk.startswith(MAGIC):
                    return
                self._bytes_left -= member.file_size
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with suppress(FileNotFoundError):
                    os.unlink(target)  # Never write through a link.
                if stat.S_ISLNK(member.external_attr >> 16) and _is_sibling(chunk):
                    os.symlink(os.fsdecode(chunk), target)
                else:
                    with open(target, "wb") as sink:
                        while chunk:
                            sink.write(chunk)
                            chunk = source.read(_CHUNK)
        except Exception as error:
            with suppress(OSError, ValueError):
                os.unlink(target)
            if isinstance(error, OSError) and error.errno:  # Our disk, not their archive.
                self.gaps.append(f"{label}, which could not be unpacked ({error.strerror})")
            else:
                self._on_corrupt(label, f"cannot be unpacked ({_reason(error)})")
        else:
            into.files[target] = label


def _is_wanted(member: str, is_wheel: bool) -> bool:
    name = member.rpartition("/")[2]
    if is_wheel:  # Its sources show what it loads.
        return bool(name) and ("." not in name or name.endswith(".py") or _is_library(name))
    return bool(name) and ("." not in name or name.lower().endswith(SUFFIXES) or _is_library(name))


def _is_library(name: str) -> bool:
    return bool(LIBRARY_NAME.search(name))


def _is_sibling(link: bytes) -> bool:
    return 0 < len(link) < _LONGEST_LINK and b"/" not in link and link not in (b".", b"..")


def _destination(member: str, folder: str, is_wheel: bool) -> str | None:
    parts = list(PurePosixPath(member).parts)
    if ".." in parts or member.startswith("/"):
        return None
    if is_wheel and len(parts) > 2 and parts[0].endswith(".data") and parts[1] in _WHEEL_SCHEMES:
        parts[:2] = [_WHEEL_SCHEMES[parts[1]]]
    return os.path.normpath(os.path.join(folder, *parts))


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__)[:120]
