"""Look on this machine for the cause of an error that a program gave."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from firstfault.doctor import tracebacks, trials
from firstfault.doctor.elf import LIBRARY_NAME
from firstfault.doctor.examiner import Examiner, clues_of, mkl_among
from firstfault.doctor.loader import Search
from firstfault.doctor.scan import RealProcess, Scan, Scanner
from firstfault.doctor.subjects import Gatherer
from firstfault.findings import Finding, Severity
from firstfault.native.limits import these_limits
from firstfault.observations.cpu import AES
from firstfault.observations.library import (
    UNKNOWN_FILE,
    Fault,
    OpenMpRuntimes,
    Sighting,
    Unresolved,
)
from firstfault.observations.limits import Limits
from firstfault.observations.package import Failure
from firstfault.observations.symptom import LIMITS, Symptom, Topic
from firstfault.rules.limits import judge_limit
from firstfault.rules.package import judge_packages
from firstfault.rules.symptom import judge_symptom

_OF_PACKAGES = (Topic.PACKAGE, Topic.IMPORT, Topic.NUMPY_1, Topic.NUMPY_NEWER)
_STATIC_TLS = "static TLS block"


@dataclass(frozen=True, kw_only=True)
class FailureSnapshot:
    """What is known of the process that failed. Of a pasted log, that is nothing."""

    process: RealProcess | None = None
    suspects: Sequence[str] = ()  # Files whose loading failed.
    jars: Sequence[str] = ()
    variables: dict[str, str] | None = None
    observed: dict[str, Search] = field(default_factory=dict)
    imports: Sequence[str] = ()  # All that it did, if it only imported modules.
    limits: Limits | None = None
    has_own_limits: bool = False  # Otherwise `ulimit` may have been another for it.
    is_hearsay: bool = False  # The program printed it, and the loader's log has no such failure.
    may_probe: bool = True  # False where our CPU may not be that process's.


@dataclass(frozen=True)
class Diagnosis:
    symptom: Symptom
    findings: list[Finding]  # Causes that were found here.
    checked: str | None = None  # Otherwise, what was examined in vain.
    verified: bool | None = None  # Whether the symptom's own advice works here.

    @property
    def or_decoded(self) -> list[Finding]:
        if self.findings or self.symptom.topic is Topic.IMPORT:  # Of that, nothing was decoded.
            return self.findings
        return [judge_symptom(self.symptom, self.checked, self.verified)]


def diagnose(
    symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner, scratch: str
) -> Diagnosis:
    if symptom.topic is None:
        return Diagnosis(symptom, [])
    if symptom.topic is Topic.AES:
        return _aes(symptom, snapshot, examiner, scratch)
    if symptom.topic is Topic.CPU:
        return _cpu(symptom, snapshot, examiner)
    if symptom.topic in LIMITS:
        limits = snapshot.limits or these_limits()
        finding, state = judge_limit(symptom, limits, are_its_own=snapshot.has_own_limits)
        return Diagnosis(symptom, [finding] if finding else [], state)
    if symptom.topic in _OF_PACKAGES:
        return _package(symptom, snapshot, examiner, scratch)
    if examiner.unsupported:
        return Diagnosis(symptom, [], f"This machine was not checked: {examiner.unsupported}.")
    if symptom.topic is Topic.DEVICE:
        return _device(symptom, examiner)
    if symptom.topic is Topic.STATIC_TLS:
        return _static_tls(symptom, snapshot, examiner)
    if symptom.topic is Topic.THREADING:
        return _threading(symptom, examiner)
    return _library(symptom, snapshot, examiner, scratch)


def _package(
    symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner, scratch: str
) -> Diagnosis:
    if examiner.python is None:
        return Diagnosis(symptom, [])
    review, failure = examiner.review(examiner.python), symptom.failure or Failure(message="")
    if symptom.topic in (Topic.NUMPY_1, Topic.NUMPY_NEWER):
        case = review.blame_numpy(failure, needs_newer=symptom.topic is Topic.NUMPY_NEWER)
    elif symptom.clue == "protobuf":
        case = review.blame_protobuf(failure)
    else:
        case = review.blame(failure, symptom.clue)
    if case is None and (findings := _swallowed(failure, snapshot, examiner, scratch)):
        return Diagnosis(symptom, findings)
    case = case or (review.failed_import(failure) if symptom.topic is Topic.IMPORT else None)
    findings = judge_packages([case] if case else [])
    return Diagnosis(symptom, findings, "The packages that are installed here show no cause.")


def _swallowed(
    failure: Failure, snapshot: FailureSnapshot, examiner: Examiner, scratch: str
) -> list[Finding]:
    """A package may catch the loader's error, and fail later with words of its own."""
    site = tracebacks.site_of(failure.importing or "")
    module = tracebacks.module_of(failure.importing or "")
    if examiner.unsupported or not (examiner.python and module and site in examiner.python.sites):
        return []
    if "ModuleNotFoundError" in failure.message:
        return []
    gatherer, package = Gatherer(scratch), module.partition(".")[0]
    gatherer.add_environment(examiner.python, focus=f"{site}/{package}")
    hollow = Scanner(gatherer, examiner.searcher(snapshot.variables)).run().hollow
    sightings = [Sighting(fault, failed_import=package) for fault in hollow.values()]
    return examiner.judge(sightings, examiner.python)


def _threading(symptom: Symptom, examiner: Examiner) -> Diagnosis:
    verified = trials.try_variables(
        examiner.prober,
        ["libgomp.so.1", "mkl"],
        {"MKL_THREADING_LAYER": "GNU"},
        clue="is incompatible with libgomp",
        before={"MKL_THREADING_LAYER": "INTEL"},
    )
    tried = "A test that loads libgomp and then mkl-service fails here too, and works with the fix."
    return Diagnosis(symptom, [], tried if verified else None, verified)


def _static_tls(symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner) -> Diagnosis:
    """No file shows it, as it depends on all that was loaded before."""
    library = symptom.file or symptom.clue or ""
    loads = _loads(symptom, snapshot)
    verified = trials.try_variables(examiner.prober, loads, {"LD_PRELOAD": library}, _STATIC_TLS)
    advice = f"Have it loaded at the start:\n    export LD_PRELOAD={shlex.quote(library)}"
    tried = f"With the fix, a test load of {', '.join(loads)} works." if verified else None
    return Diagnosis(replace(symptom, advice=advice), [], tried, verified)


def _loads(symptom: Symptom, snapshot: FailureSnapshot) -> list[str]:
    """Imports that would fail again. The user's own modules are never run a second time."""
    file = symptom.failure.importing if symptom.failure else None
    module = tracebacks.module_of(file) if file and os.path.isfile(file) else None
    return [*snapshot.imports] or ([module] if module else [])


def _with_fix_tried(
    sighting: Sighting, symptom: Symptom, snapshot: FailureSnapshot, examiner: Examiner
) -> Sighting:
    """On the import that failed; or else on the file, if it fails alone in the same way."""
    fault, variables = sighting.fault, snapshot.variables or dict(examiner.variables)
    if not (examiner.can_probe and trials.is_triable(fault)):
        return sighting
    root = examiner.files.get(path := os.path.abspath(fault.loaded_by or fault.file))
    as_file = [path] if root and not root.is_program else []
    by_name = []
    if isinstance(fault, Unresolved):  # The loader stops at the first of those that it lacks.
        asker = examiner.files.get(fault.file)
        by_name = [fault.name, *filter(examiner.locate, asker.needed if asker else ())]
    search_path = {"LD_LIBRARY_PATH": variables.get("LD_LIBRARY_PATH", "")}
    for loads in filter(None, [_loads(symptom, snapshot), as_file, by_name]):
        if trials.fails(examiner.prober, loads, clues_of(fault), search_path):
            tried = examiner.try_fix(sighting, loads, variables)
            if tried.fix_verified:  # Otherwise it may only lack what its program had loaded.
                return tried
    return sighting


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
    reproduced = True if snapshot.process and not snapshot.is_hearsay else None
    sightings = [Sighting(fault, reproduced=reproduced) for fault in faults]
    sightings[:1] = [_with_fix_tried(s, symptom, snapshot, examiner) for s in sightings[:1]]
    findings = examiner.judge(sightings, examiner.python)
    if not findings and symptom.failure and examiner.python:
        findings = judge_packages(
            filter(None, [examiner.review(examiner.python).blame(symptom.failure)])
        )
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
