"""The three examinations: libraries, the CPU and devices."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from firstfault.doctor import devices, host
from firstfault.doctor.elf import Elf, ElfFiles
from firstfault.doctor.loader import Searcher
from firstfault.doctor.names import Labels, stem
from firstfault.doctor.packages import PythonEnvironment
from firstfault.doctor.probing import FRAMEWORKS, Ending, Prober
from firstfault.doctor.scan import Scan
from firstfault.findings import Finding
from firstfault.observations.cpu import AES, Ars5Failure, Cpu, Probe
from firstfault.observations.device import Devices
from firstfault.observations.library import (
    Displaced,
    ExecutableStack,
    Fault,
    Route,
    Sighting,
    Unresolved,
)
from firstfault.rules import cpu as cpu_rules
from firstfault.rules.device import judge_devices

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
        self._host = None if self.unsupported else host.this_host(cpu, variables)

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
                verified = self._try_fix(fault, module) if is_same else None
                kept.append(replace(sighting, reproduced=is_same or None, fix_verified=verified))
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
        seen = devices.observe(driver, self.prober, self.variables)
        builds = list(devices.builds_in(python, self.prober)) if python else []
        if python and python is self.python and seen.driver and seen.driver.gpus:
            self.probe_frameworks([build.framework for build in builds if build.cuda])
            builds = list(devices.builds_in(python, self.prober))
        self.devices = replace(seen, builds=tuple(builds))
        return list(judge_devices(self.devices))

    @property
    def unfinished(self) -> list[Probe]:
        """Probes that tell nothing."""
        return [p for p in self.prober.results if p.state == "timed out" or p.signal == "SIGKILL"]

    def _try_fix(self, fault: Fault, module: str) -> bool | None:
        folders = self.searcher().host.library_path
        if isinstance(fault, Unresolved) and fault.exact and fault.exact[0].folder:
            folders = [fault.exact[0].folder, *folders]
        elif isinstance(fault, Displaced) and fault.route is Route.LIBRARY_PATH:
            culprit = os.path.realpath(os.path.dirname(fault.used))
            folders = [folder for folder in folders if os.path.realpath(folder) != culprit]
        else:
            return None
        ending = self.prober.run(
            "extension", module, variables={"LD_LIBRARY_PATH": ":".join(folders)}
        )
        return None if ending.status is None else ending.answer is not None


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
