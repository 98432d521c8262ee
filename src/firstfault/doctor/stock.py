"""Every library that is on hand, by name: what is there instead of the one that was asked for."""

from __future__ import annotations

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from firstfault.doctor.elf import EXTENSION_NAME, LIBRARY_NAME, Elf
from firstfault.doctor.loader import Searcher, Step
from firstfault.doctor.names import Labels, is_content_hashed, is_under, stem
from firstfault.doctor.packages import listing
from firstfault.doctor.subjects import Kind, Subject, neighbours
from firstfault.observations.library import Copy


class Stock:
    def __init__(self, subjects: Sequence[Subject], searcher: Searcher, labels: Labels) -> None:
        self._subjects, self._searcher, self._labels = subjects, searcher, labels
        self._files, self._host = searcher.files, searcher.host
        self.owners = {
            elf: subject
            for subject in reversed(subjects)
            for path in subject.files
            if (elf := self._files.get(path))
        }
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for subject in subjects:
            for path in subject.files:
                self._shelve(path, self._by_stem)

    def bundled(self, name: str) -> list[str]:
        """Files of the subjects that are some release of this library."""
        return self._by_stem.get(stem(name), [])

    def answers_to(self, path: str, name: str) -> bool:
        elf = self._files.get(path)
        return os.path.basename(name) in (os.path.basename(path), elf and elf.soname)

    def anywhere(self, name: str, steps: Sequence[Step] = ()) -> list[str]:
        """Also those near the subjects, in the folders that were searched, and of the system."""
        searched = (
            os.path.join(folder, entry)
            for _, folder in steps
            if folder
            for entry in listing(folder)
            if LIBRARY_NAME.search(entry) and stem(entry) == stem(name)
        )
        system = (
            p for n, paths in self._host.cache.items() if stem(n) == stem(name) for p in paths
        )
        paths = [*self.bundled(name), *self._nearby.get(stem(name), []), *searched, *system]
        distinct: dict[Elf, str] = {}
        for path in sorted(paths, key=lambda path: os.path.basename(path) != name):
            if elf := self._usable(path):
                distinct.setdefault(elf, path)
        return list(distinct.values())

    def for_other_machines(self, name: str) -> list[str]:
        files = (path for subject in self._subjects for path in subject.files)
        elves = ((p, self._files.get(p)) for p in files if os.path.basename(p) == name)
        return [path for path, elf in elves if elf and elf.machine != self._host.machine]

    def beside(self, path: str, name: str) -> list[str]:
        folder = os.path.dirname(path)
        return [p for p in self._nearby.get(stem(name), []) if os.path.dirname(p) == folder]

    def everything(self) -> Iterator[tuple[Elf, str]]:
        nearby = (path for paths in self._nearby.values() for path in paths)
        for path in (*(path for subject in self._subjects for path in subject.files), *nearby):
            elf = self._files.get(path)
            if elf and elf.machine == self._host.machine:
                yield elf, path

    def is_another_packages(self, path: str, requester: str) -> bool:
        """A package with modules of its own keeps its libraries for those."""
        elf = self._files.get(path)
        owner = self.owners.get(elf) if elf else None
        package = owner.package_of(path) if owner else None
        if owner is None or package is None or package == owner.package_of(requester):
            return False
        folder, asker = "{}/{}.libs".format(*package), self._files.get(requester)
        if asker and is_under(path, folder):  # `pillow.libs` is PIL's, by PIL's run path alone.
            return os.path.basename(folder) not in f"{asker.rpath}{asker.runpath}"
        modules = filter(EXTENSION_NAME.search, owner.files)
        return any(owner.package_of(module) == package for module in modules)

    def copy(self, path: str, requester: str = "") -> Copy:
        asker = self._files.get(requester)
        needed_in = self.owners.get(asker) if asker else None
        elf = self._files.get(path)
        owner = self.owners.get(elf) if elf else None
        is_later = (
            owner is not None
            and needed_in is not None
            and owner.kind in (Kind.FILE, Kind.FOLDER)
            and self._subjects.index(owner) > self._subjects.index(needed_in)
        )
        return Copy(
            file=self._labels(path),
            name=(elf and elf.soname) or os.path.basename(path),
            folder=self._labels.folder_of(path),
            bundled=not self.is_another_packages(path, requester)
            if owner
            else not self.is_of_system(path),
            loaded_later=is_later,
        )

    def is_of_system(self, path: str) -> bool:
        return os.path.realpath(os.path.dirname(path)) in self._system_folders

    @cached_property
    def _system_folders(self) -> set[str]:
        cached = {os.path.dirname(path) for paths in self._host.cache.values() for path in paths}
        return set(map(os.path.realpath, {*cached, *self._host.layout.default_folders}))

    @cached_property
    def _nearby(self) -> dict[str, list[str]]:
        shelves: dict[str, list[str]] = defaultdict(list)
        given = [subject.files[0] for subject in self._subjects if subject.kind is Kind.FILE]
        for path in {os.path.dirname(path): path for path in given}.values():
            if not self.is_of_system(path):
                for neighbour in neighbours(path):
                    if not self.is_of_system(neighbour):
                        self._shelve(neighbour, shelves)
        return shelves

    def _shelve(self, path: str, shelves: dict[str, list[str]]) -> None:
        if elf := self._usable(path):
            for key in {stem(path), stem(elf.soname or path)}:
                shelves[key].append(path)

    def _usable(self, path: str) -> Elf | None:
        elf = self._files.get(path)
        is_ours = elf and elf.machine == self._host.machine and elf.is_for_linux
        return elf if elf and is_ours and elf.is_loadable and not elf.is_program else None


def same_build(one: Elf, other: Elf) -> bool:
    """Packagers patch a library's names and run path, and leave its build id."""
    if one is other or (
        one.soname and one.soname == other.soname and is_content_hashed(one.soname)
    ):
        return True
    if one.build_id and other.build_id:
        return one.build_id == other.build_id
    with suppress(OSError):
        return filecmp.cmp(one.path, other.path, shallow=False)
    return False
