"""Which files of a subject something loads, and how surely. Only those can be at fault."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from firstfault.doctor.elf import EXTENSION_NAME, X86_64, Elf, ElfFiles
from firstfault.doctor.names import is_below, is_under, stem, without_architecture
from firstfault.doctor.sources import Package, Reach
from firstfault.doctor.subjects import Kind, Subject

_OTHER_SYSTEM = re.compile(r"(?i)bsd|sunos|solaris|android|musl|alpine|dragonfly|aix|darwin|qnx")
_OTHER_C_LIBRARY = re.compile(r"libc\.so(\.(?!6$)[\d.]+)?$|libc\.musl|ld-musl")
_MACHINE_IN_PATH = {True: r"(?i)x86[-_]64|amd64|x64", False: r"(?i)aarch_?64|arm64"}
_LARGEST_SCANNED = 32 * 2**20


class Claim(IntEnum):
    OPTIONAL = 0  # A plug-in that nothing is seen to load, or whose failure is handled.
    POSSIBLE = 1  # Loaded under some condition.
    OFFERED = 2  # Nothing here loads it, so whoever uses the subject does.
    SURE = 3


@dataclass(eq=False)
class Entry:
    path: str
    elf: Elf
    claim: Claim  # Before any source has been parsed.
    family: str  # Its package, JAR or folder.
    package: Package | None = None
    is_extension: bool = False
    host: Entry | None = None  # The program that names it as a plug-in.


_CLAIMS = {
    Reach.ALWAYS: Claim.SURE,
    Reach.CONDITIONAL: Claim.POSSIBLE,
    Reach.GUARDED: Claim.OPTIONAL,
}


class Entries:
    def __init__(self, subject: Subject, files: ElfFiles, machine: str) -> None:
        self.subject = subject
        self._machine = machine
        self._packages: dict[tuple[str, str], Package] = {}
        self._plug_in_names: dict[Elf, bytes] = {}
        self.elves: dict[Elf, str] = {}
        for path in sorted(subject.files, key=os.path.islink):
            elf = files.get(path)
            if elf and elf.is_loadable and not self._is_for_another_system(path, elf):
                self.elves.setdefault(elf, path)
        self.usable = {elf: path for elf, path in self.elves.items() if elf.machine == machine}

    def package_at(self, path: str) -> Package | None:
        key = self.subject.package_of(path)
        if key and key not in self._packages:
            self._packages[key] = Package(*key)
        return self._packages[key] if key else None

    def family_of(self, path: str) -> str:
        package = self.package_at(path)
        return self.subject.jars.get(path) or (package.name if package else self.subject.label)

    def is_in_focus(self, path: str) -> bool:
        return self.subject.focus is None or is_under(path, self.subject.focus)

    @cached_property
    def starts(self) -> list[Entry]:
        """Programs, extension modules, JNI libraries, and files that were named to us."""
        return list(filter(None, (self._start(path, elf) for elf, path in self.usable.items())))

    def rest(self, reached: set[Elf]) -> Iterator[Entry]:
        """The libraries that no start brings in. `reached` may grow between them."""
        starts = {entry.elf for entry in self.starts}
        others = [(e, p) for e, p in self.usable.items() if e not in starts and not e.is_program]
        # These are there for another file's sake, even if that one asks for another release.
        needed = {
            stem(name)
            for elf, path in self.usable.items()
            for name in elf.needed
            if stem(name) != stem(path)
        }
        with_starts = {entry.family for entry in self.starts}
        for elf, path in sorted(others, key=lambda other: stem(other[1]) in needed):
            if elf in reached:
                continue
            entry = Entry(path, elf, Claim.OPTIONAL, self.family_of(path), self.package_at(path))
            if entry.package and entry.package.loaders_of(path):
                entry.claim = Claim.POSSIBLE
            elif self.subject.kind is Kind.ENVIRONMENT or stem(path) in needed:
                pass
            elif entry.family not in with_starts:
                entry.claim = Claim.POSSIBLE if self._extends_one_above(entry) else Claim.OFFERED
            elif not entry.package and (host := self._host_naming(path)):
                entry.claim, entry.host = Claim.POSSIBLE, host
            yield entry

    def strangers(self) -> Iterator[Entry]:
        """Files for another machine that are not just one build among several."""
        ours = {without_architecture(path) for path in self.usable.values()}
        served = {self.family_of(path) for path in self.usable.values()}
        for elf, path in self.elves.items():
            if elf.machine == self._machine:
                continue
            entry = Entry(path, elf, Claim.SURE, self.family_of(path), self.package_at(path))
            entry.is_extension = bool(EXTENSION_NAME.search(path))
            if self.subject.kind is Kind.FILE or path == self.subject.focus:
                yield entry
            elif without_architecture(path) in ours:
                continue
            elif entry.is_extension and entry.package:
                entry.claim = Claim.OFFERED
                if entry.family not in served or self.settle(entry) is Claim.SURE:
                    yield entry
            elif self.subject.kind is not Kind.ENVIRONMENT and (
                not served or self._is_filed_as_ours(path)
            ):
                yield entry

    def settle(self, entry: Entry) -> Claim:
        """Its claim, once the package's source has been consulted. That is slow."""
        package = entry.package
        if package is None or entry.claim in (Claim.SURE, Claim.OPTIONAL):
            return entry.claim
        if entry.is_extension:
            if (reach := package.reach_of_module(entry.path)) is not None:
                return _CLAIMS[reach]
            peers = [e for e in self.starts if e.package is package and e.is_extension]
            if package.mentions(_module(entry.path)):
                return Claim.POSSIBLE
            if package.numbers(_module(entry.path)):
                return Claim.OPTIONAL
            is_unused = any(package.mentions(_module(peer.path)) for peer in peers)
            return Claim.OPTIONAL if is_unused else Claim.OFFERED
        reaches = [package.reach_of_load(file) for file in package.loaders_of(entry.path)]
        claims = [Claim.POSSIBLE if reach is None else _CLAIMS[reach] for reach in reaches]
        return max(claims, default=entry.claim)

    def _start(self, path: str, elf: Elf) -> Entry | None:
        subject = self.subject
        entry = Entry(path, elf, Claim.SURE, self.family_of(path), self.package_at(path))
        entry.is_extension = _is_extension(path, elf)
        if subject.kind is Kind.FILE or path == subject.focus:
            return entry
        if entry.is_extension:
            entry.claim = self._extension_claim(entry)
        elif elf.is_program:
            if entry.package or path in subject.jars:
                return None  # A helper or a test, which the package starts in its own way.
            if subject.kind is not Kind.FOLDER:
                entry.claim = Claim.POSSIBLE
        elif subject.kind is Kind.FOLDER and is_jni(elf):
            entry.claim = Claim.OFFERED
        else:
            return None
        return entry

    def _extension_claim(self, entry: Entry) -> Claim:
        package, python = entry.package, self.subject.python
        if package is None:
            return Claim.OFFERED if self.subject.kind is Kind.FOLDER else Claim.OPTIONAL
        folders = os.path.relpath(entry.path, package.site).split("/")[:-1]
        tag = EXTENSION_NAME.search(entry.path)
        ours = "".join(python.version.split(".")[:2]) if python and python.version else None
        is_importable = all(map(str.isidentifier, folders)) and not (
            tag and tag[2] and ours and tag[2] != ours
        )
        if not is_importable or package.site.endswith("lib-dynload"):  # `_tkinter` may lack Tk.
            return Claim.OPTIONAL
        return Claim.OFFERED if folders else Claim.SURE

    def _extends_one_above(self, entry: Entry) -> bool:
        """A plug-in lies in a folder below the library that it links to."""
        return any(
            (elf.soname or os.path.basename(path)) in entry.elf.needed
            and is_below(entry.path, path)
            for elf, path in self.usable.items()
        )

    def _host_naming(self, path: str) -> Entry | None:
        name = os.fsencode(os.path.basename(path))
        programs = (entry for entry in self.starts if entry.elf.is_program)
        return next((entry for entry in programs if name in self._names_in(entry.elf)), None)

    def _names_in(self, elf: Elf) -> bytes:
        """The library names in a program that calls `dlopen`."""
        if elf not in self._plug_in_names:
            self._plug_in_names[elf] = b""
            if b"dlopen\0" in elf.strings and os.access(elf.path, os.R_OK):
                with open(elf.path, "rb") as file:
                    data = file.read(_LARGEST_SCANNED)
                ends = (found.end() for found in re.finditer(rb"\.so[.\d]*\0", data))
                self._plug_in_names[elf] = b"".join(data[max(0, end - 256) : end] for end in ends)
        return self._plug_in_names[elf]

    def _is_filed_as_ours(self, path: str) -> bool:
        """As under `linux-x86_64/` in a JAR."""
        pattern = _MACHINE_IN_PATH[self._machine == X86_64]
        return bool(re.search(pattern, self.subject.members.get(path, "")))

    def _is_for_another_system(self, path: str, elf: Elf) -> bool:
        """JARs and packages carry builds for every system, and pick one when they run."""
        if self.subject.kind is Kind.FILE:
            return False
        if not elf.is_for_linux:
            return True
        if path not in self.subject.jars:
            return False
        inner = self.subject.members[path]
        return bool(_OTHER_SYSTEM.search(inner)) or any(map(_OTHER_C_LIBRARY.match, elf.needed))


def _module(path: str) -> str:
    return os.path.basename(path).partition(".")[0]


def _is_extension(path: str, elf: Elf) -> bool:
    name = os.fsencode(_module(path))
    return bool(EXTENSION_NAME.search(path)) or b"PyInit_%s\0" % name in elf.strings


def is_jni(elf: Elf) -> bool:
    return b"\0Java_" in elf.strings or b"JNI_OnLoad\0" in elf.strings
