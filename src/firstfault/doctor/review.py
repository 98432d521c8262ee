"""Which packages are at fault: by their records, for a library's fault, or for an exception."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from firstfault.doctor import ownership, tracebacks
from firstfault.doctor.elf import ElfFiles
from firstfault.doctor.extensions import Extensions
from firstfault.doctor.packages import PythonEnvironment
from firstfault.doctor.records import Distribution, Records
from firstfault.doctor.requirements import Requirements, is_of_frameworks
from firstfault.findings import Finding
from firstfault.observations import library
from firstfault.observations import package as seen
from firstfault.observations.library import Sighting
from firstfault.observations.package import Case, Failure, Package
from firstfault.rules import providers, releases
from firstfault.rules.library import judge_libraries
from firstfault.rules.modules import DISTRIBUTIONS, distribution_of
from firstfault.rules.package import judge_packages

_ASKED_FOR = (
    r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)'",
    r"(?<!initialized )module '(?P<module>[\w.]+)' has no attribute '(?P<name>\w+)'",
    r"`(?P<module>np)\.(?P<name>\w+)` was removed",
    r"No module named '(?P<module>[\w.]+)'(?P<name>)",
)
_NAMED = re.compile(r"([A-Za-z][\w-]*)[`'\"]?(?=[ (]{0,2}(?:[Vv]ersion|[<>=~]=? ?\d|v?\d+\.\d))")
_PROTOBUF_3 = SpecifierSet("<3.21")


class Suspect(NamedTuple):
    parties: tuple[Distribution, ...]  # The first is the one to import.
    fault: seen.PackageFault


class Review:
    def __init__(self, python: PythonEnvironment, files: ElfFiles) -> None:
        self.records = Records(python)
        self._files = files
        self._requirements = Requirements(self.records)
        self._extensions = Extensions(self.records, self._requirements, files)

    @cached_property
    def suspects(self) -> list[Suspect]:
        """What the records and files show, with nothing run. A cause comes before its effects."""
        records, extensions = self.records, self._extensions
        found = [
            Suspect(listers, ownership.collision(listers, paths, records, self._requirements))
            for listers, paths in self._shared.items()
        ]
        found += (Suspect((one,), fault) for one, fault in ownership.incomplete(records))
        for_torch, for_numpy = dict(extensions.for_other_torch()), extensions.for_numpy_1
        found += (Suspect((one,), fault) for one, fault in for_torch.items())
        if for_numpy:
            found.append(Suspect((*for_numpy,), extensions.other_numpy(next(iter(for_numpy)))))
        told = {"numpy": {*for_numpy}, "torch": {*for_torch}, "pytorch": {*for_torch}}
        return found + [
            Suspect((one,), fault)
            for one, fault in self._requirements.unmet_among_frameworks()
            if one not in told.get(fault.name, ())
        ]

    def judge(self, sightings: Sequence[Sighting]) -> list[Finding]:
        """Each library's fault as that of a package, where one accounts for it."""
        cases: dict[seen.PackageFault, Case] = {}
        left = []
        for sighting in sightings:
            if (fault := self._behind(sighting.fault)) is None:
                left.append(self.with_owners(sighting))
            elif sighting.is_loaded:
                breaks = judge_libraries([sighting])[0].title
                has_failed = bool(sighting.reproduced or sighting.failed_import)
                cases.setdefault(fault, Case(fault, breaks=breaks, has_failed=has_failed))
        return [*judge_packages(cases.values()), *judge_libraries(left)]

    def with_owners(self, sighting: Sighting) -> Sighting:
        records, fields = self.records, vars(sighting.fault)
        keys = ("file", "loaded_by", "expected_in", "provider", "used", "other")
        owners = {fields[key]: records.owner(fields[key]) for key in keys if fields.get(key)}
        elf, torch = self._files.get(sighting.fault.file), records.by_name.get("torch")
        linked = re.search(r"libcu(?:dart|blas)\.so\.(\d+)", " ".join(elf.needed if elf else ()))
        of_torch = releases.cuda_of(records.package(torch).variant) if torch else None
        return replace(
            sighting,
            owners=tuple((file, records.package(one)) for file, one in owners.items() if one),
            installer=records.installer(),
            site=next((s for s in records.python.sites if s.endswith("-packages")), None),
            cuda=int(linked[1]) if linked else of_torch[0] if of_torch else None,
        )

    def blame_numpy(self, failure: Failure, *, needs_newer: bool) -> Case | None:
        """For an exception that says that some module does not fit NumPy, and not which."""
        numpy, stale = self.records.by_name.get("numpy"), self._extensions.for_numpy_1
        if numpy is None:
            return None
        involved = [one for one in self._involved(failure) if one is not numpy]
        needs_newer = needs_newer or numpy.version.startswith("1.")
        culprit = next(iter(involved or ([] if needs_newer else stale)), None)
        if culprit and culprit not in stale and not needs_newer:  # It imports one that is.
            required = [found for _, _, found in self._requirements.demands(culprit)]
            culprit = next((one for one in stale if one in (*involved, *required)), culprit)
        if culprit is None:
            return None
        stated = (u for u in self._requirements.unmet(culprit) if needs_newer and u.name == "numpy")
        fault = next(stated, None) or self._extensions.other_numpy(culprit, needs_newer=needs_newer)
        return Case(fault, error=failure.message or None, has_failed=True)

    def blame_protobuf(self, failure: Failure) -> Case | None:
        """Generated code states no requirement, and protobuf's message says what it would be."""
        protobuf = self.records.by_name.get("protobuf")
        culprit = next((one for one in self._involved(failure) if one is not protobuf), None)
        if protobuf is None or culprit is None:
            return None
        fault = self._requirements.fault(culprit, ("protobuf", _PROTOBUF_3, protobuf))
        return Case(replace(fault, is_stated=False), error=failure.message, has_failed=True)

    def blame(self, failure: Failure, named: str | None = None) -> Case | None:
        """A fault in the records that fits this exception. Its message may have `named` one."""
        involved = self._involved(failure)
        culprit = self.records.by_name.get(named or "") or self.records.owner(failure.importing)
        module, _ = _asked_for(failure.message)
        provider = self.records.provider(module) if module else None
        said: set[str] = {
            canonicalize_name(word) for word in re.findall(r"\w[\w-]*", failure.message)
        }
        said |= {re.split("[<>=]", name)[0] for m, name in DISTRIBUTIONS.items() if m == module}

        def fitting() -> Iterator[seen.PackageFault]:
            for parties, fault in self.suspects:
                is_party = culprit in parties or provider in parties
                if isinstance(fault, seen.Incomplete):
                    stems = {canonicalize_name(_module_name(file)) for file in fault.files}
                    if is_party and (fault.is_gutted or stems & said):
                        yield fault
                elif is_party and isinstance(fault, seen.Collision | seen.OtherTorch):
                    yield fault
            theirs = provider and self.records.package(provider)
            for one in dict.fromkeys(filter(None, [culprit, *involved])):
                for unmet in self._requirements.unmet(one):
                    if unmet.name in said or (theirs and unmet.found == theirs):
                        yield unmet
            for unmet in self._requirements.unmet(culprit) if culprit else ():
                is_inside = any(unmet.found == self.records.package(one) for one in involved)
                if is_inside or (unmet.found and is_of_frameworks(unmet.name) and not module):
                    yield unmet

        fault = next(fitting(), None)
        return Case(fault, error=failure.message or None, has_failed=True) if fault else None

    def failed_import(self, failure: Failure) -> Case | None:
        """Where the records show nothing: what the package asked for, and of which other."""
        records = self.records
        culprit = records.owner(failure.importing)
        if culprit is None or failure.importing is None:
            return None
        fault = seen.FailedImport(
            package=records.package(culprit), file=records.labels(failure.importing)
        )
        module, name = _asked_for(failure.message)
        asked, top = ".".join(filter(None, [module, name])), (module or "").partition(".")[0]
        provider = records.provider(module) if module else self._pointed_to(failure, culprit)
        if provider and provider is not culprit:
            companions = releases.COMPANIONS if provider.name == "torch" else ()
            installed = filter(None, map(records.by_name.get, companions))
            fault = replace(fault, name=asked or None, provider=records.package(provider))
            fault = replace(fault, companions=tuple(map(records.package, installed)))
        elif top in sys.stdlib_module_names and top not in DISTRIBUTIONS:
            python = Package(name="Python", version=records.python.version or "here")
            fault = replace(fault, name=asked, provider=python)
        elif module and not (provider or name):
            listed = (r.name for r in culprit.requirements(with_extras=True))
            known = (one for one in listed if canonicalize_name(one) == canonicalize_name(top))
            to_install = distribution_of(top) or next(known, None)
            fault = replace(fault, name=top, to_install=to_install)
        return Case(fault, error=failure.message or None, has_failed=True)

    def module_to_try(self, suspect: Suspect) -> str | None:
        file = isinstance(suspect.fault, seen.OtherNumpy) and suspect.fault.file
        if file and ".cpython-" in file:
            return tracebacks.module_of(os.path.abspath(file))
        return next((name for name in suspect.parties[0].modules if name != "nvidia"), None)

    @cached_property
    def _shared(self) -> dict[tuple[Distribution, ...], list[str]]:
        return ownership.shared_files(self.records)

    def _pointed_to(self, failure: Failure, culprit: Distribution) -> Distribution | None:
        """Another package: one that the message names with a version, or that raised."""
        named = (
            self.records.by_name.get(canonicalize_name(n)) for n in _NAMED.findall(failure.message)
        )
        others = [*named, *self._involved(failure)[:1]]
        return next((one for one in others if one and one is not culprit), None)

    def _involved(self, failure: Failure) -> list[Distribution]:
        """Innermost first."""
        owners = map(self.records.owner, filter(os.path.isabs, reversed(failure.files)))
        return list(dict.fromkeys(filter(None, owners)))

    def _behind(self, fault: library.Fault) -> seen.PackageFault | None:
        """The search path's faults stay the loader's, whatever else is wrong with the packages."""
        if isinstance(fault, library.Unresolved):
            name, sources = os.path.basename(fault.name), [copy.file for copy in fault.near]
        elif isinstance(fault, library.MissingSymbols):
            name, sources = None, list(filter(None, [fault.expected_in]))
        elif isinstance(fault, library.MissingVersions):
            name, sources = None, [fault.provider]
        else:
            return None
        records = self.records
        for file in (*([] if name else sources), fault.file):
            if paths := self._shared.get(listers := tuple(records.owners(file))):
                paths = sorted(paths, key=lambda path: records.labels(path) != file)
                return ownership.collision(
                    listers, paths, records, self._requirements, has_failed=True
                )
        for _, lost in self.suspects:
            if isinstance(lost, seen.Incomplete) and name in [*map(os.path.basename, lost.files)]:
                return lost
        owner, elf = records.owner(fault.file), self._files.get(fault.file)
        if owner is None or elf is None:
            return None
        is_extension = owner.name not in ("torch", "libtorch")
        if other := self._extensions.other_torch(owner, elf) if is_extension else None:
            as_a_whole = (f for parties, f in self.suspects if parties == (owner,))
            return next((f for f in as_a_whole if isinstance(f, seen.OtherTorch)), other)
        packages = [records.package(one) for one in map(records.owner, sources) if one]
        wheel = providers.wheel_of(name) if name and not getattr(fault, "exact", ()) else None
        for unmet in self._requirements.unmet(owner):
            if unmet.found in packages or (
                wheel and re.fullmatch(rf"{wheel}(-cu\d+)?", unmet.name)
            ):
                return unmet
        return None


def _asked_for(message: str) -> tuple[str | None, str | None]:
    """The module that an exception's message finds lacking, and the name in it."""
    for pattern in _ASKED_FOR:
        if found := re.search(pattern, message):
            return {"np": "numpy"}.get(found["module"], found["module"]), found["name"] or None
    return None, None


def _module_name(file: str) -> str:
    return os.path.basename(file).partition(".")[0]
