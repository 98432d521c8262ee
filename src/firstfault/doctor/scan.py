"""The static scan: load each subject on paper, and keep the faults that matter."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from firstfault.doctor import conflicts, parts
from firstfault.doctor.conflicts import Trial
from firstfault.doctor.elf import EXTENSION_NAME, BadElf, Elf, NotElf, Symbol
from firstfault.doctor.entries import Claim, Entries, Entry, is_jni
from firstfault.doctor.inspection import Inspector, Setting
from firstfault.doctor.loader import Load, Loaded, Process, Searcher
from firstfault.doctor.names import DRIVER_LIBRARY, stem
from firstfault.doctor.preloading import Preloading
from firstfault.doctor.stock import Stock
from firstfault.doctor.subjects import Gatherer, Kind, Subject
from firstfault.observations.library import (
    Corrupt,
    Displaced,
    ExecutableStack,
    Fault,
    MissingSymbols,
    Route,
    Sighting,
    Unresolved,
    WrongMachine,
)

_OF_PYTHON = (b"Py", b"_Py")
_OF_JAVA = (b"JNI_", b"JVM_", b"JAWT_", b"JNU_", b"jio_")
_FROM_OUTSIDE = (Route.LIBRARY_PATH, Route.PRELOAD, Route.CACHE, Route.DEFAULT)


@dataclass
class Scan:
    sightings: list[Sighting] = field(default_factory=list)
    modules: dict[Fault, str] = field(default_factory=dict)  # The import that would meet a fault.
    hollow: dict[str, Fault] = field(default_factory=dict)  # Packages with no file that loads.
    idle: dict[str, str] = field(default_factory=dict)  # Plug-ins that cannot load, and why.
    files: dict[Elf, str] = field(default_factory=dict)
    system: dict[str, Elf] = field(default_factory=dict)  # What the subjects take from outside.
    gaps: list[str] = field(default_factory=list)
    lost_parts: list[Unresolved] = field(default_factory=list)  # Met only on a GPU.
    faults: list[Fault] = field(default_factory=list)  # All, those of idle plug-ins included.


@dataclass(frozen=True, kw_only=True)
class RealProcess:
    """What a process that was seen had loaded, when it came to the subjects."""

    program: str | None = None
    loaded: Sequence[str] = ()


class Scanner:
    def __init__(
        self, gatherer: Gatherer, searcher: Searcher, real: RealProcess | None = None
    ) -> None:
        gatherer.finish()
        self._gatherer, self._searcher, self._real = gatherer, searcher, real
        self._labels, self._files = gatherer.labels, searcher.files
        self._stock = Stock(gatherer.subjects, searcher, self._labels)
        self._inspector = Inspector(searcher, self._stock, self._labels)
        self._scan = Scan(gaps=gatherer.gaps)
        self._done: list[Preloading] = []
        self._trials: list[Trial] = []
        self._base = Process(searcher)
        self._base.start_unknown()
        self._start(real.program if real else None)

    def look_for(self, name: str, requester: str) -> Fault | None:
        """What is in the way of a `dlopen` of this name, if anything."""
        search = self._searcher.search(name, self._base.program)
        return None if search.path else self._inspector.miss(requester, name, search)

    def run(self) -> Scan:
        for subject in self._gatherer.subjects:
            self._examine(subject)
        self._scan.sightings += map(Sighting, self._gatherer.corrupt)
        for elf, path, part in parts.loaded_by_name(self._scan.files):
            search = self._searcher.search(part, Loaded(path, elf, Route.PATH, self._base.program))
            fault = None if search.path else self._inspector.miss(path, part, search)
            self._scan.lost_parts += [fault] if isinstance(fault, Unresolved) else []
        self._scan.faults += self._scan.lost_parts
        found = conflicts.between(self._trials, self._inspector, self._labels, self._searcher.host)
        self._scan.sightings += map(Sighting, found)
        return self._scan

    def _examine(self, subject: Subject) -> None:
        entries = Entries(subject, self._files, self._searcher.host.machine)
        self._scan.files |= {e: p for e, p in entries.elves.items() if entries.is_in_focus(p)}
        if subject.python and self._real is None:
            self._start(subject.python.interpreter)
        preloading = Preloading(entries, self._base, self._stock, list(self._done))
        reached: set[Elf] = set()
        trials: list[Trial] = []
        for entry in itertools.chain(entries.starts, entries.rest(reached)):
            if entries.is_in_focus(entry.path):
                trial = self._try(entry, preloading, trials)
                if entry.claim is not Claim.OPTIONAL:
                    reached.update(library.elf for library in trial.load.new)
                trials.append(trial)
        self._weigh(trials, entries)
        unloadable = list(self._unloadable(entries))
        self._scan.sightings += unloadable
        self._scan.faults += (sighting.fault for sighting in unloadable)
        self._trials += trials
        self._done.append(preloading)
        if subject.kind is Kind.FILE and trials and not trials[0].load.misses:
            self._base = trials[0].load.process  # What comes next is loaded into it.

    def _start(self, path: str | None) -> None:
        elf = self._files.get(path) if path else None
        if path and elf and elf.machine == self._searcher.host.machine and elf.needed:
            self._base = Process(self._searcher)
            load = self._base.start(path, elf)
            faults = self._inspector.faults(load, Setting())
            self._scan.sightings += map(Sighting, faults)
            self._scan.faults += faults
            self._note_system(load)
        for loaded in self._real.loaded if self._real else ():
            self._base.adopt(loaded)

    def _note_system(self, load: Load) -> None:
        outside = (new for new in load.new if new.elf not in self._stock.owners)
        self._scan.system |= {new.name: new.elf for new in outside if not new.elf.is_program}

    def _try(self, entry: Entry, preloading: Preloading, earlier: list[Trial]) -> Trial:
        supply = partial(preloading.supply, entry)
        if entry.elf.is_program:
            before = Process(self._searcher)
            load = before.copy().start(entry.path, entry.elf, supply)
        else:
            hosts = (trial.load.process for trial in earlier if trial.entry is entry.host)
            before = next(hosts, self._base) if entry.host else self._base
            load = before.copy().open(entry.path, entry.elf, supply)
        if entry.claim is Claim.OPTIONAL:
            faults = self._inspector.misses(load)
        else:
            setting = Setting(
                bundled_copy=partial(self._bundled_copy, entry, preloading),
                still_undefined=partial(self._still_undefined, entry, preloading.entries, load),
            )
            try:
                faults = self._inspector.faults(load, setting)
            except BadElf as problem:
                faults = []
                self._scan.gaps.append(f"{self._labels(entry.path)}: a file {problem}")
            self._note_system(load)
        self._scan.faults += faults
        return Trial(entry, preloading.entries, before, supply, load, faults)

    def _bundled_copy(
        self, entry: Entry, preloading: Preloading, requester: Loaded, name: str
    ) -> str | None:
        """One that lies unused beside the requester, while a copy from outside is loaded."""
        used, entries, stock = requester.needs[name], preloading.entries, self._stock
        if used.route not in _FROM_OUTSIDE or requester.elf not in entries.usable:
            return None
        subject = entries.subject
        if requester.path in subject.jars:
            copies = [path for path in stock.bundled(name) if not self._labels.folder_of(path)]
        elif used.elf in entries.usable or (subject.python and not entry.package):
            return None
        elif subject.kind is Kind.FILE:
            copies = [*stock.bundled(name), *stock.beside(requester.path, name)]
        else:
            copies = [p for p in stock.bundled(name) if entries.family_of(p) == entry.family]
            copies = [path for path in copies if self._files.get(path) in entries.usable]
        elves = {path: elf for path in copies if (elf := self._files.get(path))}
        if used.elf in elves.values():
            return None
        for path, elf in elves.items():
            own_name = elf.soname or os.path.basename(path)
            is_release = f"{own_name}.".startswith(f"{name}.") or name.startswith(f"{own_name}.")
            if is_release and not self._serves_another(elf, preloading):
                return path
        return None

    def _serves_another(self, elf: Elf, preloading: Preloading) -> bool:
        path = preloading.entries.usable.get(elf)
        if path is None or preloading.entries.subject.kind is Kind.FILE:
            return False
        if any(start.elf is elf for start in preloading.entries.starts):
            return True  # A JNI library or module that shares a name with what it wraps.
        return elf in preloading.loaded_by(preloading.entries.family_of(path))

    def _still_undefined(
        self, entry: Entry, entries: Entries, load: Load, library: Loaded, left: list[Symbol]
    ) -> list[Symbol]:
        if entry.elf.is_program:
            return left
        program = load.process.program
        is_python = program and any(
            other.elf.defines(b"Py_Initialize") for other in load.process.shared_scope
        )
        of_host = _OF_JAVA if is_python else _OF_JAVA + _OF_PYTHON
        left = [symbol for symbol in left if not symbol[0].startswith(of_host)]
        if not is_python and (entry.is_extension or is_jni(entry.elf)):
            maths = self._searcher.search("libm.so.6", None).path  # Python and Java both have it.
            left = elf.lacks(left) if maths and (elf := self._files.get(maths)) else left
        for earlier in load.process.libraries:  # It may have been loaded with RTLD_GLOBAL.
            left = earlier.lacks(left)
        releases = {stem(other.name) for other in load.root.closure()}
        for preloading in (*self._done, None):
            others = preloading.entries if preloading else entries
            for elf, path in others.usable.items():
                if not any(name in elf.strings for name, _ in left[:3]) or stem(path) in releases:
                    continue
                if preloading or self._may_be_global(entry, library, entries, path):
                    left = elf.lacks(left)
        return left

    def _may_be_global(self, entry: Entry, library: Loaded, entries: Entries, path: str) -> bool:
        """Whether the file at `path` may lend its symbols to a library that does not link to it."""
        if entry.package is None:
            elf = self._files.get(path)
            is_sibling = library.elf is not entry.elf and path in entries.subject.jars
            is_plug_in = not (entry.is_extension or is_jni(entry.elf))
            return is_sibling or is_plug_in or bool(elf and elf.is_program)
        owner = entries.package_at(path)
        if not entry.is_extension and owner is entry.package:
            return True
        return any(p and p.mentions("RTLD_GLOBAL", path) for p in (entry.package, owner))

    def _weigh(self, trials: list[Trial], entries: Entries) -> None:
        """A file that may not be loaded is at fault only where the files contradict each other."""
        subject = entries.subject
        sound = [trial.entry for trial in trials if all(map(_is_harmless, trial.faults))]
        in_use = {entry.family for entry in sound if entry.claim > Claim.OPTIONAL}
        with_any = {entry.family for entry in sound if ".libs/" not in entry.path}
        for trial in (trial for trial in trials if trial.faults):
            entry, package = trial.entry, trial.entry.package
            claim = entries.settle(entry)
            if any(DRIVER_LIBRARY.match(miss.name) for miss in trial.load.misses):
                is_named = subject.kind is Kind.FILE or entry.path == subject.focus
                claim = claim if is_named else Claim.OPTIONAL  # Having no GPU is no fault.
            elif claim is Claim.OFFERED and entry.family not in in_use:
                claim = Claim.SURE
            elif package and entry.family not in with_any and package.has_source:
                is_unreported = claim < Claim.SURE and not _is_contradiction(trial.faults[0])
                self._scan.hollow |= {entry.family: trial.faults[0]} if is_unreported else {}
            for fault in trial.faults:
                self._file(fault, entry, claim, subject)

    def _file(self, fault: Fault, entry: Entry, claim: Claim, subject: Subject) -> None:
        is_contradiction = _is_contradiction(fault)
        if subject.unseen and isinstance(fault, Unresolved) and not is_contradiction:
            self._leave_unchecked(fault, subject)
        elif claim is Claim.SURE or (claim > Claim.OPTIONAL and is_contradiction):
            self._scan.sightings.append(Sighting(fault))
            if entry.is_extension and entry.package:
                self._scan.modules[fault] = entry.package.module_name(entry.path)
        elif not _is_harmless(fault):
            self._scan.idle.setdefault(self._labels(entry.path), _lack(fault))
            if _is_worth_a_note(fault, claim, subject):
                self._scan.sightings.append(Sighting(fault, is_loaded=False))

    def _leave_unchecked(self, fault: Unresolved, subject: Subject) -> None:
        shown = ", ".join(subject.unseen[:3]) + (" and more" if subject.unseen[3:] else "")
        gap = f"libraries that may come from required packages that were not given ({shown})"
        self._scan.idle.setdefault(fault.file, _lack(fault))
        if gap not in self._scan.gaps:
            self._scan.gaps.append(gap)

    def _unloadable(self, entries: Entries) -> Iterator[Sighting]:
        subject, machine = entries.subject, self._searcher.host.machine
        strangers = [entry for entry in entries.strangers() if entries.is_in_focus(entry.path)]
        for entry in strangers:
            file = self._labels(entry.path)
            yield Sighting(WrongMachine(file=file, machine=entry.elf.machine, host_machine=machine))
        for path in filter(entries.is_in_focus, subject.files):
            problem = self._files.read(path)
            if not isinstance(problem, BadElf):
                continue
            is_named = subject.kind is Kind.FILE or path == subject.focus
            sighting = Sighting(Corrupt(file=self._labels(path), problem=str(problem)))
            if is_named or EXTENSION_NAME.search(path):
                yield sighting
            elif not os.access(path, os.R_OK):
                self._scan.gaps.append(f"{self._labels(path)}, which {problem}")
            elif not isinstance(problem, NotElf) or (".so" in path and problem.is_damage):
                yield replace(sighting, is_loaded=subject.kind is not Kind.ENVIRONMENT)


def _is_contradiction(fault: Fault) -> bool:
    """More than the absence of something that an optional feature would need."""
    if isinstance(fault, Unresolved):
        return bool(fault.dead_link) or any(copy.bundled for copy in (*fault.exact, *fault.near))
    if isinstance(fault, MissingSymbols):
        return bool(fault.expected_in or fault.abi_twin)
    return True


def _is_harmless(fault: Fault) -> bool:
    """The file loads here all the same."""
    if isinstance(fault, Displaced):
        return not fault.lacking
    return isinstance(fault, ExecutableStack) and not fault.refused


def _is_worth_a_note(fault: Fault, claim: Claim, subject: Subject) -> bool:
    if isinstance(fault, Unresolved) and any(copy.bundled for copy in fault.near):
        return True
    return claim > Claim.OPTIONAL and subject.kind is not Kind.ENVIRONMENT


def _lack(fault: Fault) -> str:
    if isinstance(fault, Unresolved):
        return f"needs {fault.name}"
    if isinstance(fault, MissingSymbols):
        return f"needs the symbol {fault.symbols[0]}"
    return f"cannot load {fault.file}"
