"""The examinations: libraries, packages, the CPU and devices."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from firstfault.doctor import devices, host, trials
from firstfault.doctor.elf import Elf, ElfFiles
from firstfault.doctor.loader import Searcher
from firstfault.doctor.names import Labels, stem
from firstfault.doctor.packages import PythonEnvironment
from firstfault.doctor.probing import FRAMEWORKS, Ending, Prober
from firstfault.doctor.review import Review
from firstfault.doctor.scan import Scan
from firstfault.findings import Finding
from firstfault.observations.cpu import AES, Ars5Failure, Cpu, Probe
from firstfault.observations.device import Build, Devices
from firstfault.observations.library import (
    Displaced,
    ExecutableStack,
    Fault,
    Sighting,
)
from firstfault.rules import cpu as cpu_rules
from firstfault.rules.device import judge_devices
from firstfault.rules.library import judge_libraries
from firstfault.rules.releases import COMPANIONS

_MOST_IMPORTS = 8
_OTHER_GENERATORS = ("Philox", "MT19937")


class Examiner:
    def __init__(
        self,
        *,
        cpu: Cpu | None,
        variables: Mapping[str, str],
        python: PythonEnvironment | None,
        limit_s: float,
    ) -> None:
        """Only `python`'s libraries are ever run."""
        self.cpu, self.variables, self.python = cpu, variables, python
        self.files = ElfFiles()
        self.prober = Prober(python.interpreter if python else None, limit_s)
        self.devices: Devices | None = None
        self.unsupported = host.unsupported()
        self.can_probe = sys.platform == "linux"
        self._reviews: dict[PythonEnvironment, Review] = {}
        self._host = None if self.unsupported else host.this_host(cpu, variables)

    def adopt(self, python: PythonEnvironment) -> None:
        """That of a command, in place of ours."""
        self.python, self.prober = python, Prober(python.interpreter, self.prober.limit_s)

    def review(self, python: PythonEnvironment) -> Review:
        if python not in self._reviews:
            self._reviews[python] = Review(python, self.files)
        return self._reviews[python]

    def judge(
        self, sightings: Sequence[Sighting], python: PythonEnvironment | None
    ) -> list[Finding]:
        """In terms of that environment's packages, if there is one."""
        if python and sightings:
            return self.review(python).judge(sightings)
        return judge_libraries(sightings)

    def searcher(self, variables: Mapping[str, str] | None = None) -> Searcher:
        assert self._host
        return Searcher(replace(self._host, variables=variables or self.variables), self.files)

    def confirm(self, scan: Scan) -> list[Sighting]:
        """Import the modules that look broken. What then works was loaded in a way not foreseen."""
        kept: list[Sighting] = []
        endings: dict[str, Ending] = {}
        for sighting in scan.sightings:
            fault, module = sighting.fault, scan.modules.get(sighting.fault, "")
            is_granted = isinstance(fault, ExecutableStack) and not fault.refused
            if module and not is_granted and module not in endings and len(endings) < _MOST_IMPORTS:
                endings[module] = self.prober.run("extension", module)
            if is_granted or (ending := endings.get(module)) is None:
                kept.append(sighting)
                continue
            if ending.answer is None:
                is_same = any(clue in f"{ending.error}{ending.output}" for clue in clues_of(fault))
                seen = replace(sighting, reproduced=is_same or None)
                kept.append(self.try_fix(seen, [module]) if is_same else seen)
            elif (
                isinstance(fault, Displaced)
                and os.path.realpath(fault.used) in ending.answer["mapped"]
            ):
                kept.append(replace(sighting, fault=replace(fault, lacking=())))
        for package, fault in list(scan.hollow.items())[:_MOST_IMPORTS]:
            # It handles the failure, by its source. It may yet be unable to go on without.
            error = self.prober.run("extension", package).error
            if error and "ModuleNotFoundError" not in error:
                kept.append(Sighting(fault, failed_import=package))
        return kept

    def probe_frameworks(self, names: Sequence[str] = FRAMEWORKS) -> None:
        for name in names:
            is_installed = self.python and self.python.find(name)
            if self.can_probe and is_installed and name not in self.prober.answers:
                self.prober.probe(name, name)

    def probe_mkl(self, path: str) -> None:
        ars5 = self.prober.probe("MKL ARS5", "mkl_generator", path, "ARS5", library=Labels()(path))
        for generator in _OTHER_GENERATORS:
            name = f"MKL {generator}"
            self.prober.probe(name, "mkl_generator", path, generator, library=ars5.library)
        self.prober.probe("MKL BLAS", "mkl_blas", path, library=ars5.library)

    def ars5_failure(self, *, library: str | None = None, reported: bool = False) -> Finding | None:
        """`library` holds MKL's generators, and may not be run."""
        results = {probe.name: probe for probe in self.prober.results}
        probe = results.get("MKL ARS5")
        if self.cpu is None or not self.cpu.is_x86 or AES in self.cpu.features:
            return None
        if probe and not cpu_rules.is_ars5_failure(probe, self.cpu):
            probe = library = None
        if not (probe or library or reported):
            return None
        others = (results.get(f"MKL {generator}") for generator in _OTHER_GENERATORS)
        failure = Ars5Failure(
            cpu=self.cpu,
            library=probe.library if probe else library,
            reported=reported,
            probe=probe,
            alternative=next((p for p in others if p and p.state == "passed"), None),
        )
        return cpu_rules.judge_ars5(failure)

    def probe_findings(self) -> list[Finding]:
        others = (p for p in self.prober.results if not cpu_rules.is_ars5_failure(p, self.cpu))
        return list(filter(None, (cpu_rules.judge_probe(probe, self.cpu) for probe in others)))

    def model_note(self, findings: Iterable[Finding]) -> list[Finding]:
        explained = [name for finding in findings for name in finding.evidence.get("absent", ())]
        return list(filter(None, [cpu_rules.judge_model(self.cpu, explained)])) if self.cpu else []

    def device_findings(
        self, python: PythonEnvironment | None, not_to_load: Mapping[Elf, str] | None = None
    ) -> list[Finding]:
        if self.unsupported:
            return []
        driver = self.searcher().search(devices.DRIVER, None).path
        if driver and self.files.get(driver) in (not_to_load or {}):
            return []
        management = self.searcher().search(devices.MANAGEMENT, None).path
        seen = devices.observe(driver, management, self.prober, self.variables)
        builds = list(self._builds(python)) if python else []
        if python and python is self.python and seen.driver and seen.driver.gpus:
            self.probe_frameworks([build.framework for build in builds if build.cuda])
            builds = list(self._builds(python))
        self.devices = replace(seen, builds=tuple(builds))
        return list(judge_devices(self.devices))

    @property
    def has_read_packages(self) -> bool:
        return bool(self._reviews)

    @property
    def has_gpu(self) -> bool:
        return bool(self.devices and self.devices.driver and self.devices.driver.gpus)

    @property
    def unfinished(self) -> list[Probe]:
        """Probes that tell nothing."""
        return [p for p in self.prober.results if p.state == "timed out" or p.signal == "SIGKILL"]

    def try_fix(
        self, sighting: Sighting, loads: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> Sighting:
        """Where it is a variable. `loads` are known to fail without it."""
        folders = self.searcher(variables).host.library_path
        return trials.try_fix(sighting, loads, self.prober, folders, self.locate)

    def locate(self, library: str) -> str | None:
        """Among the packages' files."""
        installed = self.review(self.python).records.listers if self.python else ()
        return next((path for path in installed if os.path.basename(path) == library), None)

    def _builds(self, python: PythonEnvironment) -> Iterator[Build]:
        records = self.review(python).records
        for build in devices.builds_in(python, self.prober):
            owner = records.provider(build.framework) or records.by_name.get(build.framework)
            names = COMPANIONS if build.framework == "torch" else ()
            companions = tuple(name for name in names if name in records.by_name)
            package = records.package(owner) if owner else None
            yield replace(build, package=package, companions=companions)


def mkl_among(paths: Iterable[str]) -> str | None:
    return next(
        (path for path in paths if stem(path) == "libmkl_rt" and os.path.isfile(path)), None
    )


def clues_of(fault: Fault) -> list[str]:
    """What the loader's own message about this fault would name."""
    fields = vars(fault)
    names = [*fields.get("mangled", ()), *fields.get("versions", ())]
    if isinstance(fault, Displaced):
        return [*fault.clues, fault.name]
    return names or [os.path.basename(fields.get("name") or fault.file)]
