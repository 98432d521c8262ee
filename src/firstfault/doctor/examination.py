"""A whole examination, of the current environment or of given files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from firstfault.doctor.elf import Elf
from firstfault.doctor.examiner import Examiner, clues_of, mkl_among
from firstfault.doctor.names import Labels, is_under
from firstfault.doctor.packages import PythonEnvironment
from firstfault.doctor.probing import Ending
from firstfault.doctor.scan import Scan, Scanner
from firstfault.doctor.subjects import Gatherer, Kind
from firstfault.findings import Finding, Severity
from firstfault.observations.cpu import AES
from firstfault.observations.library import Sighting
from firstfault.observations.package import Case, OtherNumpy
from firstfault.rules.package import judge_packages
from firstfault.rules.symptom import judge_exception

MOST_NOTES = 3
_MOST_IMPORTS = 8  # Each may take as long as PyTorch's.
_BESIDE_FRAMEWORKS = (
    *("torchvision", "torchaudio", "jax", "tensorflow", "transformers", "datasets"),
    *("cv2", "scipy", "pandas", "sklearn"),
)
# A cause comes before what follows from it.
_ORDER = (
    *("cpu/missing-feature", "library/corrupt", "library/architecture", "library/shadowed"),
    *("package/collision", "package/incomplete", "package/variant", "package/abi"),
    "package/requirement",
    *("library/soname", "library/unreachable", "library/missing", "library/symbol-version"),
)


@dataclass
class Examination:
    findings: list[Finding] = field(default_factory=list)
    python: PythonEnvironment | None = None  # The one that the report describes.
    files: int = 0
    archives: int = 0
    libraries: dict[str, Elf] = field(default_factory=dict)  # Those that no package accounts for.
    idle: dict[str, str] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    labels: Labels = field(default_factory=Labels)


def of_environment(examiner: Examiner, scratch: str) -> Examination:
    assert examiner.python
    gatherer = Gatherer(scratch)
    gatherer.add_environment(examiner.python)
    examination, scan = _scan(gatherer, examiner)
    examination.python = examiner.python
    sightings = examiner.confirm(scan)
    if examiner.can_probe and (mkl := mkl_among(gatherer.subjects[0].files)):
        examiner.probe_mkl(mkl)
    examiner.probe_frameworks()
    findings = [*filter(None, [examiner.ars5_failure()]), *examiner.probe_findings()]
    findings += examiner.judge(sightings, examiner.python)
    findings += _unexplained_exceptions(examiner, sightings, scratch)
    findings += _tried_packages(examiner, findings, scratch)
    findings += _failed_imports(examiner, findings, scratch, examination.gaps)
    findings += examiner.device_findings(examiner.python)
    findings += _lost_parts(scan, examiner, examiner.python)
    examination.findings = [*findings, *examiner.model_note(findings)]
    return examination


def of_paths(paths: Sequence[str], examiner: Examiner, scratch: str) -> Examination:
    gatherer = Gatherer(scratch)
    for path in paths:
        gatherer.add(path)
    examination, scan = _scan(gatherer, examiner)
    environments = [s.python for s in gatherer.subjects if s.python and s.focus is None]
    findings = _by_environment(scan.sightings, gatherer, examiner)
    for python in environments:
        findings += judge_packages(Case(fault) for _, fault in examiner.review(python).suspects)
    if examiner.cpu and AES not in examiner.cpu.features:
        holders = (path for elf, path in scan.files.items() if elf.defines(b"vslNewStream"))
        holder = mkl_among(scan.files.values()) or next(holders, None)
        findings += filter(
            None, [examiner.ars5_failure(library=holder and gatherer.labels(holder))]
        )
    examination.python = next(iter(environments), None)
    if examination.python:
        findings += examiner.device_findings(examination.python, not_to_load=scan.files)
        findings += _lost_parts(scan, examiner, examination.python)
    examination.findings = [*findings, *examiner.model_note(findings)]
    return examination


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """One for each cause; errors first, and only a few notes."""

    def rank(finding: Finding) -> tuple[int, int]:
        place = _ORDER.index(finding.rule) if finding.rule in _ORDER else len(_ORDER)
        return list(Severity).index(finding.severity), place

    distinct: dict[tuple[str, str | None], Finding] = {}
    for finding in sorted(findings, key=rank):
        distinct.setdefault((finding.rule, finding.op or finding.module), finding)
    alarms = [f for f in distinct.values() if f.severity is not Severity.NOTE]
    return [*alarms, *list(distinct.values())[len(alarms) :][:MOST_NOTES]]


def _scan(gatherer: Gatherer, examiner: Examiner) -> tuple[Examination, Scan]:
    if examiner.unsupported:
        return Examination(gaps=[f"libraries and devices: {examiner.unsupported}"]), Scan()
    scan = Scanner(gatherer, examiner.searcher()).run()
    loose = {
        elf.soname or os.path.basename(path): elf
        for subject in gatherer.subjects
        if subject.kind in (Kind.FILE, Kind.FOLDER)
        for path in subject.files
        if (elf := examiner.files.get(path)) and elf.soname
    }
    examination = Examination(
        files=len(scan.files),
        archives=gatherer.archives,
        libraries={**loose, **scan.system},
        idle=scan.idle,
        gaps=scan.gaps,
        labels=gatherer.labels,
    )
    return examination, scan


def _by_environment(
    sightings: Sequence[Sighting], gatherer: Gatherer, examiner: Examiner
) -> list[Finding]:
    def home(sighting: Sighting) -> PythonEnvironment | None:
        file = os.path.abspath(sighting.fault.file)
        for python in (subject.python for subject in gatherer.subjects if subject.python):
            if any(is_under(file, top) for top in filter(None, [python.prefix, *python.sites])):
                return python
        return None

    homes = list(map(home, sightings))
    return [
        finding
        for python in dict.fromkeys(homes)
        for finding in examiner.judge(
            [s for s, other in zip(sightings, homes, strict=True) if other is python], python
        )
    ]


def _lost_parts(scan: Scan, examiner: Examiner, python: PythonEnvironment) -> list[Finding]:
    """Without a GPU they are never asked for, and may have been left out on purpose."""
    sightings = [Sighting(fault) for fault in scan.lost_parts if fault.exact or examiner.has_gpu]
    if python is examiner.python:
        sightings = [
            examiner.try_fix(sighting, [vars(sighting.fault)["name"]]) for sighting in sightings
        ]
    return [
        replace(
            finding,
            severity=Severity.WARNING if examiner.has_gpu else Severity.NOTE,
            cause=f"{finding.cause} cuDNN loads that part by name, at its first use of a GPU.",
        )
        for finding in examiner.judge(sightings, python)
    ]


def _tried_packages(examiner: Examiner, known: Sequence[Finding], scratch: str) -> list[Finding]:
    """Import each package that its records speak against."""
    assert examiner.python
    review, findings = examiner.review(examiner.python), []
    endings: dict[str, Ending] = {}
    passed = {probe.name for probe in examiner.prober.results if probe.state == "passed"}
    failed = {finding.module for finding in known if finding.severity is Severity.ERROR}
    for suspect in review.suspects:
        module, fault = review.module_to_try(suspect), suspect.fault
        is_of_numpy = isinstance(fault, OtherNumpy)
        if module in passed and not is_of_numpy:
            findings += judge_packages([Case(fault, imports=True)])
            continue
        is_worth_it = examiner.can_probe and fault.package.name not in failed
        if module and is_worth_it and module not in endings and len(endings) < _MOST_IMPORTS:
            ending = endings[module] = examiner.prober.run("extension", module)
            if ending.error or is_of_numpy:  # PyTorch only warns of NumPy.
                findings += _diagnosed(ending.log, examiner, scratch, only_causes=True)
        imports = module in endings and endings[module].answer is not None
        findings += judge_packages([Case(fault, imports=imports)])
    return findings


def _failed_imports(
    examiner: Examiner, known: Sequence[Finding], scratch: str, gaps: list[str]
) -> list[Finding]:
    """Two releases may not go together though no record says so. Only an import shows that."""
    assert examiner.python
    records, prober = examiner.review(examiner.python).records, examiner.prober
    failed = {finding.module for finding in known if finding.severity is Severity.ERROR}
    owners = {name: records.provider(name) for name in _BESIDE_FRAMEWORKS}
    modules = [n for n, one in owners.items() if one and records.package(one).name not in failed]
    if not (modules and examiner.can_probe):
        return []
    # All in one process, as they share most of their time. Only what fails alone too counts.
    together = prober.run("failing_imports", *modules)
    if together.status is None:
        gaps.append(f"importing {', '.join(modules)}, which took over {prober.limit_s:g} s")
        return []
    findings = []
    for module in (together.answer or {"failed": modules})["failed"]:
        if (ending := prober.run("extension", module)).error:
            findings += _diagnosed(ending.log, examiner, scratch, only_causes=True)
    return findings


def _unexplained_exceptions(
    examiner: Examiner, sightings: Sequence[Sighting], scratch: str
) -> list[Finding]:
    raised = [probe for probe in examiner.prober.results if probe.state == "raised"]
    clues = {clue for s in sightings if s.is_loaded for clue in clues_of(s.fault)}
    findings = []
    for probe in raised:
        log = examiner.prober.logs.get(probe.name, probe.detail)
        if not any(clue in probe.detail for clue in clues):
            seen = f"A test of {probe.name} failed here."
            found = _diagnosed(log, examiner, scratch, only_causes=False)
            findings += [replace(f, cause=f"{seen} {f.cause}") for f in found]
            findings += [] if found else [judge_exception(probe)]
    return findings


def _diagnosed(log: str, examiner: Examiner, scratch: str, *, only_causes: bool) -> list[Finding]:
    from firstfault.doctor import causes, symptoms  # Only now: most examinations meet no failure.

    for symptom in symptoms.recognise(log)[:1]:
        diagnosis = causes.diagnose(symptom, causes.FailureSnapshot(), examiner, scratch)
        found = diagnosis.findings if only_causes else diagnosis.or_decoded
        return [replace(finding, severity=Severity.ERROR, reproduced=True) for finding in found]
    return []
