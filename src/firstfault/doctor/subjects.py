"""Turn each PATH into the files that it holds."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from firstfault.doctor.elf import LIBRARY_NAME, MAGIC
from firstfault.doctor.names import Labels, is_under
from firstfault.doctor.packages import PythonEnvironment, environment_at, unmet_requirements
from firstfault.observations.library import Corrupt

if TYPE_CHECKING:
    from firstfault.doctor.archives import Unpacker

MOST_ENTRIES = 1_000_000  # Under one PATH.
ARCHIVE_SUFFIXES = (".jar", ".war", ".ear", ".whl")
_SITE = re.compile(r".*/(?:site|dist)-packages(?=/|$)")
# Link-time stand-ins and other roots' files: no program here loads them.
_NEVER_LOADED = frozenset(["__pycache__", ".git", ".hg", "node_modules", "stubs", "sysroot"])
_NOT_OF_ENVIRONMENT = frozenset(["pkgs", "envs", "conda-meta", "conda-bld", "share"])


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()  # Or a JAR.
    WHEELS = auto()
    ENVIRONMENT = auto()


@dataclass(eq=False)
class Subject:
    kind: Kind
    label: str
    files: list[str] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)  # Folders that Python imports from.
    jars: dict[str, str] = field(default_factory=dict)  # The JAR that each file came from.
    members: dict[str, str] = field(default_factory=dict)  # Its folder in that JAR.
    python: PythonEnvironment | None = None
    focus: str | None = None  # The part that was asked for; the rest is only its setting.
    unseen: tuple[str, ...] = ()  # Required packages that were not given.

    def package_of(self, path: str) -> tuple[str, str] | None:
        """The site and the top-level package or module."""
        site = max((site for site in self.sites if is_under(path, site)), key=len, default=None)
        if site is None:
            return None
        top = path[len(site) :].lstrip("/").partition("/")[0]
        name = top.partition(".")[0]  # `numpy.libs` belongs to `numpy`.
        if self.kind is Kind.FOLDER and not os.path.isfile(f"{site}/{name}/__init__.py"):
            return None
        return site, name


class Gatherer:
    def __init__(self, scratch: str) -> None:
        self.labels = Labels()
        self.subjects: list[Subject] = []
        self.corrupt: list[Corrupt] = []
        self.gaps: list[str] = []
        self.archives = 0
        self._scratch = scratch
        self._wheels = Subject(Kind.WHEELS, "the wheels")
        self._unpacker: Unpacker | None = None

    def add(self, given: str) -> None:
        path = os.path.abspath(given)
        if site := _SITE.match(path):  # A venv's `lib64` is a link.
            path = os.path.realpath(site[0]) + path[site.end() :]
            site = _SITE.match(path)
        if python := environment_at(path):
            self.add_environment(python)
        elif os.path.isfile(path) and _is_archive(path):
            self._add_archive(path, self._new(Kind.FOLDER, path))
        elif site and (python := environment_at(_prefix_of(site[0])) or environment_at(site[0])):
            self.add_environment(python, focus=path)
        elif os.path.isdir(path):
            self._add_folder(path)
        else:
            self.add_file(path)

    def add_file(self, path: str) -> None:
        self._new(Kind.FILE, path).files.append(os.path.abspath(path))

    def add_together(self, archives: Sequence[str]) -> None:
        """Archives whose load order is not known."""
        subject = self._new(Kind.FOLDER, "the class path")
        for path in archives:
            self._add_archive(os.path.abspath(path), subject)

    def add_environment(self, python: PythonEnvironment, focus: str | None = None) -> None:
        subject = self._new(Kind.ENVIRONMENT, focus or python.prefix or python.sites[0])
        subject.python, subject.sites, subject.focus = python, list(python.sites), focus
        folders = sorted({*python.sites, *filter(None, [python.prefix])})
        for folder in folders:
            if not any(other != folder and is_under(folder, other) for other in folders):
                subject.files += self._environment_files(folder, python)
        if focus and os.path.isfile(focus) and focus not in subject.files:
            subject.files.append(focus)

    def finish(self) -> None:
        self._wheels.unseen = unmet_requirements(self._wheels.sites)
        self.gaps += self._unpacker.gaps if self._unpacker else []

    def _new(self, kind: Kind, path: str) -> Subject:
        self.subjects.append(Subject(kind, self.labels(path)))
        return self.subjects[-1]

    def _environment_files(self, top: str, python: PythonEnvironment) -> Iterator[str]:
        programs = os.path.join(python.prefix, "bin") if python.prefix else None
        for folder, subfolders, names in self._walk(top, skipped=(".py", ".pyi", ".h")):
            unwanted = {"include", *(_NOT_OF_ENVIRONMENT if folder == python.prefix else ())}
            subfolders[:] = [n for n in subfolders if n not in unwanted and ".dist-info" not in n]
            for name in names:
                if folder == programs or (".so" in name and LIBRARY_NAME.search(name)):
                    yield os.path.join(folder, name)

    def _add_folder(self, top: str) -> None:
        subject = self._new(Kind.FOLDER, top)
        for folder, subfolders, names in self._walk(top):
            if folder != top and (python := environment_at(folder)):
                self.add_environment(python)
                subfolders.clear()
                continue
            if "__init__.py" in names and not subject.package_of(os.path.join(folder, "")):
                subject.sites.append(os.path.dirname(folder))
            for name in names:
                path = os.path.join(folder, name)
                if name.lower().endswith(ARCHIVE_SUFFIXES) and os.path.isfile(path):
                    self._add_archive(path, subject)
                elif LIBRARY_NAME.search(name) or os.access(path, os.X_OK):
                    subject.files.append(path)

    def _add_archive(self, path: str, subject: Subject) -> None:
        # Only now: zipfile and its codecs take longer to import than a small scan takes.
        from firstfault.doctor.archives import Unpacker

        self._unpacker = self._unpacker or Unpacker(self._scratch, self._on_corrupt)
        for unpacked in self._unpacker.unpack(path, self.labels(path)):
            self.archives += 1
            self.labels.files |= unpacked.files
            self.labels.folders.setdefault(unpacked.folder, unpacked.label)
            owner = self._wheels if unpacked.is_wheel else subject
            if owner not in self.subjects:
                self.subjects.append(owner)
            files = [file for file in unpacked.files if _may_be_native(os.path.basename(file))]
            owner.files += files
            if not unpacked.is_wheel:
                owner.jars |= dict.fromkeys(files, unpacked.label)
                owner.members |= {f: os.path.dirname(f)[len(unpacked.folder) :] for f in files}
            elif unpacked.folder not in owner.sites:
                owner.sites.append(unpacked.folder)

    def _on_corrupt(self, label: str, problem: str) -> None:
        self.corrupt.append(Corrupt(file=label, problem=problem))

    def _walk(
        self, top: str, skipped: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, list[str], list[str]]]:
        """Like `os.walk`, in a fixed order, and without its `lstat` of every folder."""
        pending, seen = [top], 0
        while pending and seen <= MOST_ENTRIES:
            folder = pending.pop()
            subfolders: list[str] = []
            names: list[str] = []
            try:
                with os.scandir(folder) as entries:
                    for entry in [e for e in entries if not e.name.endswith(skipped)]:
                        is_folder = entry.is_dir(follow_symlinks=False)
                        (subfolders if is_folder else names).append(entry.name)
            except OSError as error:
                self.gaps.append(f"{self.labels(folder)} ({error.strerror})")
            seen += len(names) + len(subfolders)
            subfolders = sorted(set(subfolders) - _NEVER_LOADED, reverse=True)
            yield folder, subfolders, sorted(names)
            pending += [f"{folder}/{name}" for name in subfolders]
        if pending:
            self.gaps.append(f"{self.labels(top)} after its first {MOST_ENTRIES:,} files")


def is_examinable(path: str) -> bool:
    if not os.path.isfile(path):
        return os.path.isdir(path)
    return bool(LIBRARY_NAME.search(path)) or _is_archive(path) or _start_of(path) == MAGIC


def neighbours(path: str) -> list[str]:
    """Libraries that lie near a file, where someone may have meant it to find them."""
    folder = glob.escape(os.path.dirname(path))
    patterns = ("*.so*", "*/*.so*", "../lib*/*.so*", "../*.so*")
    found = (file for pattern in patterns for file in sorted(glob.glob(f"{folder}/{pattern}")))
    return list(dict.fromkeys(os.path.normpath(f) for f in found if LIBRARY_NAME.search(f)))


def _may_be_native(name: str) -> bool:
    return bool(LIBRARY_NAME.search(name)) or ("." not in name and name != "METADATA")


def _is_archive(path: str) -> bool:
    return path.lower().endswith((*ARCHIVE_SUFFIXES, ".zip")) or _start_of(path) == b"PK\x03\x04"


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(4)
    except OSError:
        return b""


def _prefix_of(site: str) -> str:
    return os.path.normpath(os.path.join(site, "..", "..", ".."))
