"""What a package, a JAR or a start script makes available before the loader has to search."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cached_property

from firstfault.doctor.elf import Elf
from firstfault.doctor.entries import Claim, Entries, Entry
from firstfault.doctor.loader import Loaded, Process, Search
from firstfault.doctor.names import is_below
from firstfault.doctor.packages import listing, read_text
from firstfault.doctor.sources import Package
from firstfault.doctor.stock import Stock
from firstfault.doctor.subjects import Kind

_LARGEST_SCRIPT = 64 * 1024


class Preloading:
    def __init__(
        self, entries: Entries, base: Process, stock: Stock, earlier: Sequence[Preloading]
    ) -> None:
        self.entries = entries
        self._base, self._stock, self._earlier = base, stock, earlier
        self._files = base.searcher.files
        self._loads: dict[str, dict[Elf, str]] = {}
        self._answers: dict[tuple[str, str, bool], bool] = {}

    def supply(self, entry: Entry, requester: Loaded, name: str, search: Search) -> str | None:
        stock = self._stock
        copies = [path for path in stock.bundled(name) if stock.answers_to(path, name)]
        searcher = self._base.searcher
        if not copies or name in searcher.observed or name in searcher.refused:
            return None
        if search.path and searcher.own_copy(name, requester):
            return None  # It relies on its run path, and something got in the way.
        if search.path and self._files.get(search.path) in map(self._files.get, copies):
            return None
        # A loaded library answers to its soname alone. JARs may be unpacked into one folder.
        meets_neighbours = "ORIGIN" in f"{requester.elf.rpath}{requester.elf.runpath}"
        in_jar = requester.path in self.entries.subject.jars
        if not (entry.package or entry.elf.is_program or (in_jar and meets_neighbours)):
            copies = [p for p in copies if getattr(self._files.get(p), "soname", None) == name]
        copies.sort(key=lambda path: -len(os.path.commonpath([path, entry.path])))
        return next((path for path in copies if self._provides(entry, path, search)), None)

    def loaded_by(self, family: str) -> dict[Elf, str]:
        """What the files of one package or folder load without any help."""
        if family not in self._loads:
            loads = self._loads[family] = {}
            entries = [*self.entries.starts, *self._named_in_source]
            for entry in (e for e in entries if e.family == family and e.claim > Claim.OPTIONAL):
                process = self._base.copy()
                process.open(entry.path, entry.elf)
                loads |= {elf: library.path for elf, library in process.libraries.items()}
        return self._loads[family]

    @cached_property
    def _named_in_source(self) -> list[Entry]:
        return [entry for entry in self.entries.rest(set()) if entry.claim is Claim.POSSIBLE]

    def _provides(self, entry: Entry, path: str, search: Search) -> bool:
        subject = self.entries.subject
        elf = self._files.get(path)
        if elf not in self.entries.usable:
            return not entry.elf.is_program and any(e._leaves_loaded(path) for e in self._earlier)
        if path in subject.jars:  # Java code unpacks and loads them one by one.
            return not entry.elf.is_program
        if entry.claim is Claim.OPTIONAL:
            return search.path is None
        if entry.package:
            key = (entry.family, path, search.path is None)
            if key not in self._answers:
                self._answers[key] = self._package_provides(entry, entry.package, path, search)
            return self._answers[key]
        if entry.elf.is_program:
            return _has_start_script(entry.path)
        return subject.kind is Kind.FOLDER and is_below(entry.path, path)

    def _leaves_loaded(self, path: str) -> bool:
        """Whether a later PATH can count on this file of an earlier one."""
        elf = self._files.get(path)
        if elf is None or elf not in self.entries.usable:
            return False
        is_installed = self.entries.subject.kind in (Kind.ENVIRONMENT, Kind.WHEELS)
        return not is_installed or elf in self.loaded_by(self.entries.family_of(path))

    def _package_provides(self, entry: Entry, package: Package, path: str, search: Search) -> bool:
        elf, owner = self._files.get(path), self.entries.package_at(path)
        others = {start.package for start in self.entries.starts} - {package, owner}
        candidates = [package, owner, *sorted(filter(None, others), key=lambda other: other.name)]

        def is_imported(other: Package) -> bool:
            """A bare extension module leaves the order of imports to its user."""
            return (
                other is package
                or not package.has_source
                or package.mentions(other.name, entry.path)
            )

        for other in filter(None, candidates):
            if elf in self.loaded_by(other.name) and is_imported(other):
                return True
        # Reading a whole package is slow, and worth it only before a failure is declared.
        near = entry.path if search.path else None
        return any(p and p.preloads(path, near) and is_imported(p) for p in (package, owner))


def _has_start_script(program: str) -> bool:
    """One that sets LD_LIBRARY_PATH and names the program, beside it or a folder up."""
    folder, name = os.path.split(program)
    mention = re.compile(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])")
    for place in (folder, os.path.dirname(folder), os.path.join(folder, "..", "bin")):
        for path in (os.path.join(place, entry) for entry in listing(place)):
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SCRIPT:
                text = read_text(path) if os.access(path, os.X_OK) else ""
                if text.startswith("#!") and "LD_LIBRARY_PATH=" in text and mention.search(text):
                    return True
    return False
