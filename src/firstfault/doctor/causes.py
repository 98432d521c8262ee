"""Look on this machine for the cause of an error that a program gave."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from firstfault.doctor.elf import LIBRARY_NAME
from firstfault.doctor.examiner import Examiner, clues_of, mkl_among
from firstfault.doctor.loader import Search
from firstfault.doctor.scan import RealProcess, Scan, Scanner
from firstfault.doctor.subjects import Gatherer
from firstfault.findings import Finding, Severity
from firstfault.observations.cpu import AES
from firstfault.observations.library import UNKNOWN_FILE, Fault, OpenMpRuntimes, Sighting
from firstfault.observations.symptom import Symptom, Topic
from firstfault.rules.library import judge_libraries
from firstfault.rules.symptom import judge_symptom


@dataclass(frozen=True, kw_only=True)
class FailureSnapshot:
    """What is known of the process that failed. Of a pasted log, that is nothing."""

    process: RealProcess | None = None
    suspects: Sequence[str] = ()  # Files whose loading failed.
    jars: Sequence[str] = ()
    variables: dict[str, str] | None = None
    observed: dict[str, Search] = field(default_factory=dict)
    may_probe: bool = True  # False where our CPU may not be that process's.


@dataclass(frozen=True)
class Diagnosis:
    symptom: Symptom
    findings: list[Finding]  # Causes that were found here.
    checked: str | None = None  # Otherwise, what was examined in vain.

    @property
    def or_decoded(self) -> list[Finding]:
        return self.findings or [judge_symptom(self.symptom, self.checked)]


def diagnose(
    symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner, scratch: str
) -> Diagnosis:
    if symptom.topic is None:
        return Diagnosis(symptom, [])
    if symptom.topic is Topic.AES:
        return _aes(symptom, snapshot, examiner, scratch)
    if symptom.topic is Topic.CPU:
        return _cpu(symptom, snapshot, examiner)
    if examiner.unsupported:
        return Diagnosis(symptom, [], f"This machine was not checked: {examiner.unsupported}.")
    if symptom.topic is Topic.DEVICE:
        return _device(symptom, examiner)
    return _library(symptom, snapshot, examiner, scratch)


def _aes(
    symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner, scratch: str
) -> Diagnosis:
    cpu = examiner.cpu
    if cpu is None or not cpu.is_x86:
        return Diagnosis(symptom, [], "CPUID cannot be read here.")
    if AES in cpu.features:
        checked = (
            f"The CPU that firstfault runs on ({cpu.brand}) has AES-NI, so the error came from "
            "another: another machine's, a virtual machine's or an emulator's."
        )
        return Diagnosis(symptom, [], checked)
    if snapshot.may_probe and "MKL ARS5" not in examiner.prober.answers:
        gatherer = Gatherer(scratch)
        if examiner.python:
            gatherer.add_environment(examiner.python)
        installed = (path for subject in gatherer.subjects for path in subject.files)
        if mkl := mkl_among([*(snapshot.process.loaded if snapshot.process else ()), *installed]):
            examiner.probe_mkl(mkl)
    return Diagnosis(symptom, list(filter(None, [examiner.ars5_failure(reported=True)])))


def _cpu(symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner) -> Diagnosis:
    if examiner.cpu is None:
        return Diagnosis(symptom, [], "The CPU's features cannot be read here.")
    if snapshot.may_probe and snapshot.process is None:
        examiner.probe_frameworks()
    findings = examiner.probe_findings()
    notes = examiner.model_note(findings)
    level = f"x86-64-v{examiner.cpu.isa_level}" if examiner.cpu.is_x86 else "AArch64"
    checked = f"This CPU ({examiner.cpu.brand}) is at level {level}."
    return Diagnosis(
        symptom, findings, " ".join([checked, *(f"Note that {n.title}." for n in notes)])
    )


def _device(symptom: Symptom, examiner: Examiner) -> Diagnosis:
    findings = examiner.device_findings(examiner.python)
    alarms = [finding for finding in findings if finding.severity is not Severity.NOTE]
    driver = examiner.devices.driver if examiner.devices else None
    if driver is None:
        checked = "This machine has no NVIDIA driver that loads."
    else:
        served = "{}.{}".format(*driver.cuda) if driver.cuda else "of an unknown release"
        gpus = ", ".join(gpu.name for gpu in driver.gpus) or "no GPU"
        checked = f"The driver here serves CUDA {served}, and shows {gpus}."
    return Diagnosis(symptom, alarms, checked)


def _library(
    symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner, scratch: str
) -> Diagnosis:
    gatherer, searcher = Gatherer(scratch), examiner.searcher(snapshot.variables)
    searcher.observed = snapshot.observed
    searcher.refused = {symptom.missing} if symptom.missing and snapshot.process else set()
    named = [*snapshot.suspects, *filter(None, [symptom.file])]
    suspects = [p for p in dict.fromkeys(map(os.path.abspath, named)) if _is_native(p, examiner)]
    for path in suspects[:1] if snapshot.process else suspects:
        gatherer.add(path)
    process = snapshot.process
    if symptom.source == "OpenMP" and process:  # Both runtimes are loaded, and neither failed to.
        suspects = [path for path in process.loaded if "omp" in os.path.basename(path)]
        process = RealProcess(program=process.program)
        for path in suspects:
            gatherer.add_file(path)
    if snapshot.jars:
        gatherer.add_together(snapshot.jars)
    if examiner.python and not any(subject.python for subject in gatherer.subjects):
        # With a suspect, the environment is only a stock of libraries.
        gatherer.add_environment(examiner.python, focus=os.devnull if suspects else None)
    scanner = Scanner(gatherer, searcher, process)
    faults = _matching(symptom, scanner.run())
    if not faults and symptom.missing and not (suspects and symptom.missing in named):
        user = symptom.file if symptom.file and symptom.file != symptom.missing else UNKNOWN_FILE
        faults = list(filter(None, [scanner.look_for(symptom.missing, user)]))
    reproduced = True if snapshot.process else None
    findings = judge_libraries(Sighting(fault, reproduced=reproduced) for fault in faults)
    if snapshot.process:  # It did fail, whatever might have been said of the order of loading.
        findings = [replace(finding, severity=Severity.ERROR) for finding in findings]
    found = searcher.search(symptom.missing, None).path if symptom.missing else None
    checked = f"From here the loader finds {found}." if found else None
    return Diagnosis(
        symptom, findings, checked or "The files that were examined here show no cause."
    )


def _is_native(path: str, examiner: Examiner) -> bool:
    return os.path.isfile(path) and bool(LIBRARY_NAME.search(path) or examiner.files.get(path))


def _matching(symptom: Symptom, scan: Scan) -> list[Fault]:
    faults = list(dict.fromkeys([*(sighting.fault for sighting in scan.sightings), *scan.faults]))
    if symptom.source == "OpenMP":
        return [fault for fault in faults if isinstance(fault, OpenMpRuntimes)]
    if "cuDNN" in (symptom.source, symptom.clue):
        return [f for f in faults if any("cudnn" in name for name in [f.file, *clues_of(f)])]
    return [fault for fault in faults if symptom.clue in clues_of(fault)]
