"""Files that each load alone, and clash once they are in one process."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from firstfault.doctor.elf import Elf
from firstfault.doctor.entries import Claim, Entries, Entry
from firstfault.doctor.host import Host
from firstfault.doctor.inspection import Inspector, Setting
from firstfault.doctor.loader import Load, Loaded, Process, Supply
from firstfault.doctor.names import Labels, is_compiler_runtime, is_content_hashed, stem
from firstfault.doctor.stock import same_build
from firstfault.doctor.subjects import Kind
from firstfault.observations.library import Displaced, Fault, OpenMpRuntimes, Route, Twins

_MOST_BUILDS = 6  # Of one soname; every pair is tried.
_LLVM, _GNU = "LLVM", "GNU"
_YES = ("1", "true", "on", "yes", "t", "y", ".true.")


@dataclass(frozen=True, eq=False)
class Trial:
    """One entry, loaded alone."""

    entry: Entry
    entries: Entries
    before: Process
    supply: Supply
    load: Load
    faults: list[Fault]

    @property
    def is_used(self) -> bool:
        return self.entries.settle(self.entry) > Claim.OPTIONAL


User = tuple[Trial, Loaded]


def between(
    trials: Sequence[Trial], inspector: Inspector, labels: Labels, host: Host
) -> Iterator[Fault]:
    working = [t for t in trials if t.entry.claim > Claim.OPTIONAL and not t.load.misses]
    libraries = [trial for trial in working if not trial.entry.elf.is_program]
    builds: dict[str, dict[Elf, User]] = defaultdict(dict)
    for trial in libraries:
        for library in trial.load.new:
            if library.elf.soname and not (library is trial.load.root and trial.entry.is_extension):
                builds[library.elf.soname].setdefault(library.elf, (trial, library))
    for users in builds.values():
        for one, other in itertools.combinations(list(users.values())[:_MOST_BUILDS], 2):
            if not same_build(one[1].elf, other[1].elf) and _may_meet(one[0], other[0]):
                yield from _clash(one, other, inspector, labels)
    for group in (libraries, *([trial] for trial in working if trial.entry.elf.is_program)):
        yield from itertools.islice(_openmp_pairs(group, labels, host), 1)


def _openmp_pairs(trials: Sequence[Trial], labels: Labels, host: Host) -> Iterator[Fault]:
    runtimes: dict[str, User] = {}
    for trial in trials:
        for library in trial.load.new:
            # Wheels each bring a libgomp of their own, and are built for that.
            maker = _openmp_maker(library.elf, library.name)
            if maker == _LLVM or (maker and not (trial.entry.package or trial.entry.is_extension)):
                runtimes.setdefault(library.name, (trial, library))
    for (first, one), (second, other) in itertools.combinations(runtimes.values(), 2):
        maker = _openmp_maker(one.elf, one.name)
        meet = first.is_used if first is second else _may_meet(first, second)
        if meet and maker == _openmp_maker(other.elf, other.name):
            is_allowed = host.variables.get("KMP_DUPLICATE_LIB_OK", "").lower() in _YES
            is_renamed = is_content_hashed(one.name) or is_content_hashed(other.name)
            yield OpenMpRuntimes(
                file=labels(one.path),
                loaded_by=labels(first.entry.path) if one is not first.load.root else None,
                other=labels(other.path),
                other_loaded_by=None if other is second.load.root else labels(second.entry.path),
                are_gnu=maker == _GNU,
                tolerated=is_renamed if maker == _GNU else is_allowed,
            )


@functools.cache
def _openmp_maker(elf: Elf, name: str) -> str | None:
    """Intel's runtime is LLVM's. GNU's runs beside it."""
    if b"omp_" not in elf.strings or "stub" in name:
        return None
    if elf.defines(b"__kmpc_fork_call") or stem(name) in ("libomp", "libiomp5"):
        return _LLVM
    return _GNU if elf.defines(b"GOMP_parallel") else None


def _may_meet(one: Trial, other: Trial) -> bool:
    """Not if they are builds of one thing, between which a program chooses."""
    first, second = one.entries.subject, other.entries.subject
    if first is not second:
        return not (first.python and second.python) and one.is_used and other.is_used
    if one.entry.package is not other.entry.package:
        return one.is_used and other.is_used
    if one.entry.package:
        return all(trial.entries.settle(trial.entry) is Claim.SURE for trial in (one, other))
    return stem(one.entry.path) != stem(other.entry.path)


def _clash(one: User, other: User, inspector: Inspector, labels: Labels) -> Iterator[Fault]:
    """Load each after the other, or only in the order of the PATHs."""
    is_ordered = one[0].entries is not other[0].entries
    found: list[Displaced] = []
    for (first, used), (second, intended) in [(one, other), (other, one)][: 1 if is_ordered else 2]:
        if second.entries.subject.kind is Kind.FILE and used.elf in second.before.libraries:
            continue  # Its own trial came after the other's.
        process = first.load.process.copy()
        load = process.open(second.entry.path, second.entry.elf, second.supply)
        setting = Setting(
            bundled_copy=lambda _, name, own=intended: own.path if name == own.name else None  # type: ignore[misc]
        )
        found += [
            replace(
                fault,
                route=Route.EARLIER,
                first_user=labels(first.entry.path) if first.load.root is not used else None,
                order_is_known=is_ordered,
            )
            for fault in inspector.faults(load, setting)
            if isinstance(fault, Displaced) and fault.name == used.name
        ]
    if found:
        yield max(found, key=lambda fault: len(fault.lacking))
    elif is_ordered and other[1] is other[0].load.root and not is_compiler_runtime(one[1].name):
        yield Twins(file=labels(one[1].path), name=one[1].name, other=labels(other[1].path))
