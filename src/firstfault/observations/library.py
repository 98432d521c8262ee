"""What goes wrong when native libraries are loaded. Files are named as the user would name them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from firstfault.observations.package import Installer, Package

UNKNOWN_FILE = "the program"  # The loader's message does not say who asked.


class Route(Enum):
    """How the loader came to a file."""

    PATH = "its path"
    PRELOAD = "LD_PRELOAD"
    RPATH = "RPATH"
    LIBRARY_PATH = "LD_LIBRARY_PATH"
    RUNPATH = "RUNPATH"
    CACHE = "ld.so.cache"
    DEFAULT = "the system's folders"
    EARLIER = "an earlier load"


@dataclass(frozen=True, kw_only=True)
class Copy:
    """A file that is, or nearly is, the library that was asked for."""

    file: str
    name: str  # Its soname, or else its file name.
    folder: str | None  # None inside an archive.
    bundled: bool  # Neither the system's nor another package's own.
    loaded_later: bool = False


@dataclass(frozen=True, kw_only=True)
class Fault:
    file: str  # The one that is damaged, or that asks for what it does not get.
    loaded_by: str | None = None  # The program or module that brings it in.


@dataclass(frozen=True, kw_only=True)
class Unresolved(Fault):
    name: str
    searched: tuple[tuple[Route, str], ...] = ()
    exact: tuple[Copy, ...] = ()
    near: tuple[Copy, ...] = ()
    dead_link: tuple[str, str] | None = None  # A link of that name, and where it points.
    runpath_of: str | None = None  # An ancestor whose RUNPATH would have found it.


@dataclass(frozen=True, kw_only=True)
class Displaced(Fault):
    """The file gets another build than the one that came with it."""

    name: str
    used: str
    used_folder: str | None
    route: Route
    intended: Copy
    first_user: str | None = None  # What had loaded `used` before.
    order_is_known: bool = True
    lacking: tuple[str, ...] = ()  # Symbols and versions that only the intended build has.
    clues: tuple[str, ...] = ()  # The same, as the loader spells them.


@dataclass(frozen=True, kw_only=True)
class Twins(Fault):
    """Two builds are loaded under one soname, and nothing that was examined asks for it."""

    name: str
    other: str


@dataclass(frozen=True, kw_only=True)
class OpenMpRuntimes(Fault):
    other: str
    other_loaded_by: str | None
    are_gnu: bool
    tolerated: bool  # By KMP_DUPLICATE_LIB_OK, or by a packager who renamed a copy on purpose.


@dataclass(frozen=True, kw_only=True)
class AbiTwin:
    """The same C++ function, compiled for the other string ABI."""

    library: str
    symbol: str
    wants_cxx11: bool


@dataclass(frozen=True, kw_only=True)
class MissingSymbols(Fault):
    symbols: tuple[str, ...]  # Demangled.
    mangled: tuple[str, ...]
    expected_in: str | None = None
    route: Route | None = None  # To `expected_in`.
    abi_twin: AbiTwin | None = None
    defined_in: str | None = None  # A file that is not loaded, and has the first of them.


@dataclass(frozen=True, kw_only=True)
class MissingVersions(Fault):
    name: str
    versions: tuple[str, ...]
    provider: str
    route: Route | None = None
    newest: str | None = None  # Of the same series, in the provider.
    defined_in: str | None = None


@dataclass(frozen=True, kw_only=True)
class WrongMachine(Fault):
    machine: str
    host_machine: str
    needed_by: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExecutableStack(Fault):
    glibc: str
    refused: bool


@dataclass(frozen=True, kw_only=True)
class Corrupt(Fault):
    problem: str  # Completes "The file ...".
    needed_by: str | None = None


@dataclass(frozen=True, kw_only=True)
class NeedsNewerCpu(Fault):
    level: int  # 3 for x86-64-v3.
    absent: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sighting:
    """A fault, and how much is known of whether it matters."""

    fault: Fault
    is_loaded: bool = True  # False if nothing was seen to load the file.
    reproduced: bool | None = None  # Whether the real loader failed too.
    fix_verified: bool | None = None
    tried_on: tuple[str, ...] = ()  # The modules or libraries that load with the fix.
    folders: tuple[str, ...] = ()  # All that the search path had to gain for that.
    failed_import: str | None = None  # The file's package, which failed with other words.
    owners: tuple[tuple[str, Package], ...] = ()  # Of the files that the fault names.
    installer: Installer | None = None  # For a package that is not there yet.
    site: str | None = None  # Where a wheel would go.
    cuda: int | None = None  # The major release that the file is for.
