"""Resolve dependencies as glibc's loader does, on paper."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from firstfault.doctor.elf import BadElf, Elf, ElfFiles
from firstfault.doctor.host import Host
from firstfault.observations.library import Route

_TOKEN = re.compile(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)\b)")
_OWN_ROUTES = (Route.RPATH, Route.RUNPATH)

Step = tuple[Route, str]  # A folder, and why it is searched.


@dataclass(eq=False)
class Loaded:
    path: str  # As it was opened, which is what `$ORIGIN` follows.
    elf: Elf
    route: Route
    parent: Loaded | None = None  # The file whose need brought it in.
    needs: dict[str, Loaded] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.elf.soname or os.path.basename(self.path)

    def lineage(self) -> Iterator[Loaded]:
        link: Loaded | None = self
        while link:
            yield link
            link = link.parent

    def closure(self) -> list[Loaded]:
        """Itself and all that it needs, breadth first, as symbols are looked up."""
        order = [self]
        seen = {self}
        for library in order:
            for needed in library.needs.values():
                if needed not in seen:
                    seen.add(needed)
                    order.append(needed)
        return order


@dataclass(frozen=True)
class Search:
    path: str | None = None
    route: Route = Route.PATH
    steps: tuple[Step, ...] = ()
    foreign: tuple[str, ...] = ()  # Files of that name that were passed over.
    obstacle: str | None = None  # A file of that name that ended the search.

    @property
    def by_own_path(self) -> bool:
        return self.path is not None and self.route in _OWN_ROUTES


@dataclass(frozen=True)
class Miss:
    requester: Loaded
    name: str
    search: Search


@dataclass
class Load:
    """What one `dlopen`, or the start of one program, brings in."""

    root: Loaded
    process: Process
    new: list[Loaded] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    reused: list[tuple[Loaded, str]] = field(default_factory=list)  # Met by a loaded library.


# Given a requester, a name and how its search ended: a file that the program loads beforehand.
Supply = Callable[[Loaded, str, Search], str | None]


class Searcher:
    def __init__(self, host: Host, files: ElfFiles) -> None:
        self.host = host
        self.files = files
        self.observed: dict[str, Search] = {}  # What a real loader was seen to do.
        self.refused: set[str] = set()  # What it was seen not to find.
        self._searches: dict[tuple[str, tuple[Step, ...], bool], Search] = {}
        self._expanded: dict[tuple[str, str], list[str]] = {}
        self._subfolders: dict[str, list[str]] = {}

    def search(self, name: str, requester: Loaded | None) -> Search:
        if name in self.observed:
            return self.observed[name]
        if "/" in name:
            origin = requester.path if requester else "."
            return self._try(self._expand(name, origin)[:1], Route.PATH, ()) or Search()
        steps = self._own_steps(requester)
        at = sum(route is Route.RPATH for route, _ in steps)
        program = list(requester.lineage())[-1].path if requester else "."
        steps[at:at] = [
            (Route.LIBRARY_PATH, folder)
            for entry in self.host.library_path
            for folder in self._expand(entry or ".", program)
        ]
        no_defaults = bool(requester and requester.elf.skips_default_folders)
        steps += [(Route.CACHE, "")]
        defaults = () if no_defaults else self.host.layout.default_folders
        steps += [(Route.DEFAULT, folder) for folder in defaults]
        return self._walk(name, tuple(steps), no_defaults)

    def own_copy(self, name: str, requester: Loaded) -> str | None:
        """What the requester's run path leads to, were nothing else in the way."""
        steps = () if "/" in name else tuple(self._own_steps(requester))
        return self._walk(name, steps, False).path

    def _own_steps(self, requester: Loaded | None) -> list[Step]:
        if requester is None:
            return []
        if (runpath := requester.elf.runpath) is not None:
            return [(Route.RUNPATH, folder) for folder in self._expand(runpath, requester.path)]
        return [
            (Route.RPATH, folder)
            for owner in requester.lineage()
            if owner.elf.rpath and owner.elf.runpath is None
            for folder in self._expand(owner.elf.rpath, owner.path)
        ]

    def _expand(self, entries: str, owner: str) -> list[str]:
        key = (entries, owner)
        if key not in self._expanded:
            values = {
                "ORIGIN": os.path.dirname(owner) or ".",
                "LIB": self.host.layout.lib,
                "PLATFORM": self.host.layout.platform,
            }
            self._expanded[key] = [
                _TOKEN.sub(lambda token: values[token[1] or token[2]], entry) or "."
                for entry in (entries.split(":") if entries else [])
            ]
        return self._expanded[key]

    def _walk(self, name: str, steps: tuple[Step, ...], no_defaults: bool) -> Search:
        key = (name, steps, no_defaults)
        if key not in self._searches:
            foreign: list[str] = []
            ends = (
                self._try(self._candidates(name, step, no_defaults), step[0], steps, foreign)
                for step in steps
            )
            found = next(filter(None, ends), None)
            self._searches[key] = found or Search(steps=steps, foreign=tuple(foreign))
        return self._searches[key]

    def _candidates(self, name: str, step: Step, no_defaults: bool) -> list[str]:
        route, folder = step
        if route is Route.CACHE:
            barred = tuple(f"{f}/" for f in self.host.layout.default_folders) if no_defaults else ()
            usable = tuple(f"/{subfolder}/" for subfolder in self.host.subfolders if subfolder)
            return [
                path
                for path in self.host.cache.get(name, ())
                if not path.startswith(barred)
                and ("/glibc-hwcaps/" not in path or any(part in path for part in usable))
            ]
        if folder not in self._subfolders:
            tops = {subfolder.partition("/")[0] for subfolder in self.host.subfolders}
            there = {top for top in tops if os.path.isdir(os.path.join(folder, top))}
            self._subfolders[folder] = [
                os.path.join(folder, subfolder)
                for subfolder in self.host.subfolders
                if subfolder.partition("/")[0] in there
            ]
        return [os.path.join(place, name) for place in self._subfolders[folder]]

    def _try(
        self,
        paths: list[str],
        route: Route,
        steps: tuple[Step, ...],
        foreign: list[str] | None = None,
    ) -> Search | None:
        for path in paths:
            found = self.files.read(path)
            if isinstance(found, BadElf):
                if os.access(path, os.R_OK):
                    return Search(steps=steps, obstacle=path)
            elif found and found.machine == self.host.machine:
                is_library = found.is_loadable and not found.is_program
                return Search(path, route, steps) if is_library else Search(None, obstacle=path)
            elif found and foreign is None:
                return Search(foreign=(path,))
            elif found and foreign is not None and route is not Route.CACHE:
                foreign.append(path)
        return None


class Process:
    """The libraries of one imagined process."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self.program: Loaded | None = None
        self.by_name: dict[str, Loaded] = {}
        self.libraries: dict[Elf, Loaded] = {}
        self.shared_scope: list[Loaded] = []  # Those whose symbols every library sees.

    def copy(self) -> Process:
        twin = Process(self.searcher)
        twin.program, twin.shared_scope = self.program, list(self.shared_scope)
        twin.by_name, twin.libraries = dict(self.by_name), dict(self.libraries)
        return twin

    def start(self, path: str, elf: Elf, supply: Supply | None = None) -> Load:
        """Run a program. Its `$ORIGIN`, unlike a library's, has its links resolved."""
        self.program = Loaded(os.path.realpath(path), elf, Route.PATH)
        load = Load(self.program, self)
        self._register(self.program, load.new)
        self._start(load, elf.interpreter, supply)
        return load

    def start_unknown(self) -> None:
        """Stand in for whatever program will load a library. Any has the C library."""
        path = self.searcher.search("libc.so.6", None).path
        new: list[Loaded] = []
        if path and (libc := self._add(path, Route.DEFAULT, None, new)):
            self._start(Load(libc, self, new), self.searcher.host.loader, None)

    def open(self, path: str, elf: Elf, supply: Supply | None = None) -> Load:
        """`dlopen` by path. The program's RPATH applies, as the program is the last ancestor."""
        if elf in self.libraries:
            return Load(self.libraries[elf], self)
        load = Load(Loaded(path, elf, Route.PATH, self.program), self)
        self._register(load.root, load.new)
        self._resolve(load, supply)
        return load

    def adopt(self, path: str) -> None:
        """Count a library as loaded, as it is in a real process."""
        elf = self.searcher.files.get(path)
        if elf and elf.machine == self.searcher.host.machine and elf.soname:
            found = self.searcher.search(elf.soname, None)
            is_found = found.path and self.searcher.files.get(found.path) is elf
            self._add(path, found.route if is_found else Route.EARLIER, None, [])

    def _start(self, load: Load, loader: str | None, supply: Supply | None) -> None:
        if loader:
            self._add(loader, Route.PATH, self.program, load.new)
        for name in self.searcher.host.preloads:
            if path := self.searcher.search(name, self.program).path:
                self._add(path, Route.PRELOAD, self.program, load.new)
        self._resolve(load, supply)
        self.shared_scope = list(load.new)

    def _resolve(self, load: Load, supply: Supply | None) -> None:
        for requester in load.new:  # It grows as we go.
            for name in requester.elf.needed:
                if name in self.by_name:
                    requester.needs[name] = self.by_name[name]
                    load.reused.append((requester, name))
                    continue
                search = self.searcher.search(name, requester)
                path, route = search.path, search.route
                if supply and not search.by_own_path and (early := supply(requester, name, search)):
                    path, route = early, Route.EARLIER
                if path and (found := self._add(path, route, requester, load.new)):
                    requester.needs[name] = self.by_name[name] = found
                else:
                    load.misses.append(Miss(requester, name, search))

    def _add(
        self, path: str, route: Route, parent: Loaded | None, new: list[Loaded]
    ) -> Loaded | None:
        elf = self.searcher.files.get(path)
        if elf and elf not in self.libraries:
            self._register(Loaded(path, elf, route, parent), new)
        return self.libraries[elf] if elf else None

    def _register(self, library: Loaded, new: list[Loaded]) -> None:
        self.libraries[library.elf] = library
        if library.elf.soname:
            self.by_name.setdefault(library.elf.soname, library)
        new.append(library)
