"""Read the faults off one load."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from firstfault.doctor import symbols
from firstfault.doctor.elf import BadElf, Symbol
from firstfault.doctor.loader import Load, Loaded, Search, Searcher
from firstfault.doctor.names import (
    JVM_LIBRARY,
    Labels,
    is_compiler_runtime,
    is_content_hashed,
    stem,
)
from firstfault.doctor.stock import Stock, same_build
from firstfault.observations.cpu import LEVELS
from firstfault.observations.library import (
    AbiTwin,
    Corrupt,
    Displaced,
    ExecutableStack,
    Fault,
    MissingSymbols,
    MissingVersions,
    NeedsNewerCpu,
    Route,
    Unresolved,
    WrongMachine,
)

_MOST_SYMBOLS = 20
_MOST_COPIES = 4


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What is known of a load beyond its files."""

    # The copy that came with a requester that has no run path to it.
    bundled_copy: Callable[[Loaded, str], str | None] = lambda requester, name: None
    # Those symbols that nothing loaded by other means would define.
    still_undefined: Callable[[Loaded, list[Symbol]], list[Symbol]] = lambda library, left: left


class Inspector:
    def __init__(self, searcher: Searcher, stock: Stock, labels: Labels) -> None:
        self._searcher, self._stock, self._labels = searcher, stock, labels
        self._host, self._files = searcher.host, searcher.files
        self._binder = symbols.Binder()

    def faults(self, load: Load, setting: Setting) -> list[Fault]:
        found = self.misses(load)
        for library in load.new:
            # Without one of the libraries, any number of symbols are undefined.
            found += self._bindings(library, load, setting, with_symbols=not load.misses)
            found += self._demands(library, load)
        root = self._labels(load.root.path) if found else None
        return [fault if fault.file == root else replace(fault, loaded_by=root) for fault in found]

    def misses(self, load: Load) -> list[Fault]:
        found = [
            self.miss(miss.requester.path, miss.name, miss.search, miss.requester)
            for miss in load.misses
            if not JVM_LIBRARY.match(miss.name)
        ]
        loader = load.root.elf.interpreter if load.root is load.process.program else None
        if loader and not os.path.exists(loader):
            found.insert(0, Unresolved(file=self._labels(load.root.path), name=loader))
        return found

    def miss(self, file: str, wanted: str, search: Search, user: Loaded | None = None) -> Fault:
        label = self._labels
        requester = label(file)
        if search.obstacle:
            found = self._files.read(search.obstacle)
            problem = str(found) if isinstance(found, BadElf) else "is not a shared library"
            return Corrupt(file=label(search.obstacle), problem=problem, needed_by=requester)
        name = os.path.basename(wanted)
        paths = [
            path
            for path in self._stock.anywhere(name, search.steps)
            if not (is_content_hashed(path) and self._stock.is_another_packages(path, file))
        ]
        strangers = search.foreign or ([] if paths else self._stock.for_other_machines(name))
        if strangers and (foreign := self._files.get(strangers[0])):
            return WrongMachine(
                file=label(strangers[0]),
                machine=foreign.machine,
                host_machine=self._host.machine,
                needed_by=requester,
            )
        exact = [path for path in paths if self._would_serve(path, name)]
        links = (os.path.join(folder, name) for _, folder in search.steps if folder)
        dead = next((p for p in links if os.path.islink(p) and not os.path.exists(p)), None)
        return Unresolved(
            file=requester,
            name=wanted,
            searched=tuple((route, folder and label(folder)) for route, folder in search.steps),
            exact=tuple(self._stock.copy(path, file) for path in exact[:_MOST_COPIES]),
            near=tuple(self._stock.copy(p, file) for p in paths if p not in exact)[:_MOST_COPIES],
            dead_link=(label(dead), os.readlink(dead)) if dead else None,
            runpath_of=self._uninherited(user, wanted) if user else None,
        )

    def _would_serve(self, path: str, name: str) -> bool:
        """A search goes by the file's name; what is loaded from an archive, by its soname."""
        if self._labels.folder_of(path):
            return os.path.basename(path) == name
        return getattr(self._files.get(path), "soname", None) == name

    def _uninherited(self, user: Loaded, name: str) -> str | None:
        ancestors = (a for a in user.lineage() if a.elf.runpath is not None)
        found = next((a for a in ancestors if self._searcher.own_copy(name, a)), None)
        return self._labels(found.path) if found else None

    def _bindings(
        self, library: Loaded, load: Load, setting: Setting, with_symbols: bool
    ) -> Iterator[Fault]:
        versions = symbols.absent_versions(library)
        undefined = self._binder.undefined(library, load) if with_symbols else []
        if undefined:
            # A library that is too old for one version is too old for its other symbols too.
            absent = {v for name, v, _ in library.elf.versions_needed.values() if name in versions}
            # A system library may leave a function unbound for as long as nobody calls it.
            is_system = library.elf not in self._stock.owners and library is not load.root
            undefined = [
                (name, version)
                for name, version in undefined
                if version not in absent
                if version or not (is_system and self._stock.is_of_system(library.path))
            ]
            undefined = setting.still_undefined(library, undefined)
        for name, used in library.needs.items():
            intended = self._intended(library, name, setting)
            elf = self._files.get(intended) if intended else None
            if intended is None or elf is None:
                continue
            if same_build(elf, used.elf) and self._stock.answers_to(intended, name):
                continue
            left = elf.lacks(undefined)
            lacking, undefined = sorted(set(undefined) - set(left), key=undefined.index), left
            is_cure = set(versions.get(name, ())) <= set(elf.versions_defined.values())
            older = versions.pop(name, []) if is_cure else []
            if lacking or older or not is_compiler_runtime(name):
                yield self._displaced(library, name, intended, lacking, older)
        for name, absent_here in versions.items():
            yield self._missing_versions(library, name, absent_here)
        if undefined:
            yield self._missing_symbols(library, load, undefined)

    def _intended(self, library: Loaded, name: str, setting: Setting) -> str | None:
        used = library.needs[name]
        if used.parent is library and used.route in (Route.RPATH, Route.RUNPATH):
            return None
        own = self._searcher.own_copy(name, library)
        if own and self._files.get(own) is used.elf:
            return None
        intended = own or setting.bundled_copy(library, name)
        return None if intended is None or self._stock.is_of_system(intended) else intended

    def _displaced(
        self, library: Loaded, name: str, intended: str, lacking: list[Symbol], versions: list[str]
    ) -> Fault:
        used = library.needs[name]
        first_user = used.parent if used.parent is not library else None
        is_given = used.route in (Route.PATH, Route.PRELOAD)
        return Displaced(
            file=self._labels(library.path),
            name=name,
            used=self._labels(used.path),
            used_folder=self._labels.folder_of(used.path),
            route=used.route,
            intended=self._stock.copy(intended),
            first_user=self._labels(first_user.path) if first_user and not is_given else None,
            lacking=(*versions[::-1], *self._readable(lacking)),
            clues=(*versions, *(os.fsdecode(symbol) for symbol, _ in lacking)),
        )

    def _missing_versions(self, library: Loaded, name: str, versions: list[str]) -> Fault:
        provider = library.needs[name]
        others = (path for path in self._stock.anywhere(name) if self._stock.answers_to(path, name))
        better = (
            path
            for path in others
            if (elf := self._files.get(path)) and set(versions) <= {*elf.versions_defined.values()}
        )
        found = next(better, None)
        return MissingVersions(
            file=self._labels(library.path),
            name=name,
            versions=tuple(versions),
            provider=self._labels(provider.path),
            route=provider.route,
            newest=symbols.newest_like(versions[-1], provider.elf),
            defined_in=self._labels(found) if found else None,
        )

    def _missing_symbols(self, library: Loaded, load: Load, undefined: list[Symbol]) -> Fault:
        twin, symbol = self._abi_twin(load, undefined)
        undefined = sorted(undefined, key=lambda other: other != symbol)
        provider = symbols.likely_provider(library, symbol)
        loaded = load.process.libraries
        releases = self._stock.anywhere(provider.name) if provider else []
        candidates = [*((self._files.get(p), p) for p in releases), *self._stock.everything()]
        elsewhere = (p for e, p in candidates if e and e not in loaded and e.defines(symbol[0]))
        found = next(elsewhere, None)
        if provider is None and found:
            provider = next(
                (n for n in library.needs.values() if stem(n.name) == stem(found)), None
            )
        return MissingSymbols(
            file=self._labels(library.path),
            symbols=tuple(self._readable(undefined)),
            mangled=tuple(os.fsdecode(name) for name, _ in undefined),
            expected_in=self._labels(provider.path) if provider else None,
            route=provider.route if provider else None,
            abi_twin=twin,
            defined_in=self._labels(found) if found else None,
        )

    def _abi_twin(self, load: Load, undefined: list[Symbol]) -> tuple[AbiTwin | None, Symbol]:
        pairs = [
            (symbol, provider, name)
            for symbol in undefined[:_MOST_SYMBOLS]
            for provider in load.root.closure()
            for name in symbols.lookalikes(symbol[0], provider.elf)
        ]
        texts = self._demangle([name for symbol, _, other in pairs for name in (symbol[0], other)])
        for (symbol, provider, _), wanted, offered in zip(
            pairs, texts[::2], texts[1::2], strict=True
        ):
            if symbols.differ_in_string_abi(wanted, offered):
                library, wants_cxx11 = self._labels(provider.path), symbols.uses_cxx11(wanted)
                return AbiTwin(library=library, symbol=offered, wants_cxx11=wants_cxx11), symbol
        return None, undefined[0]

    def _readable(self, undefined: list[Symbol]) -> list[str]:
        shown = undefined[:_MOST_SYMBOLS]
        texts = self._demangle([name for name, _ in shown])
        return [f"{t}@{v}" if v else t for t, (_, v) in zip(texts, shown, strict=True)]

    def _demangle(self, names: list[bytes]) -> list[str]:
        paths = self._host.cache.get("libstdc++.so.6", [])
        elves = filter(None, map(self._files.get, paths))
        return symbols.demangle(names, [e.path for e in elves if e.machine == self._host.machine])

    def _demands(self, library: Loaded, load: Load) -> Iterator[Fault]:
        elf, host, program = library.elf, self._host, load.process.program
        if host.cpu and elf.isa_level > host.isa_level > 0 and host.glibc >= (2, 33):
            needed = {feature for level in LEVELS[: elf.isa_level - 1] for feature in level}
            absent = tuple(sorted(needed - host.cpu.features))
            yield NeedsNewerCpu(file=self._labels(library.path), level=elf.isa_level, absent=absent)
        # At a program's start, the loader grants any of its libraries such a stack.
        is_granted = load.root is program or any(
            other.elf.executable_stack for other in load.process.shared_scope
        )
        if elf.executable_stack and not is_granted:
            yield ExecutableStack(
                file=self._labels(library.path),
                glibc=".".join(map(str, host.glibc)),
                refused=host.refuses_executable_stack,
            )
