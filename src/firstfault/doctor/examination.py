"""A whole examination, of the current environment or of given files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from firstfault.doctor.elf import Elf
from firstfault.doctor.examiner import Examiner, clues_of, mkl_among
from firstfault.doctor.names import Labels
from firstfault.doctor.packages import PythonEnvironment
from firstfault.doctor.scan import Scan, Scanner
from firstfault.doctor.subjects import Gatherer, Kind
from firstfault.findings import Finding, Severity
from firstfault.observations.cpu import AES
from firstfault.observations.library import Sighting
from firstfault.rules.library import judge_libraries
from firstfault.rules.symptom import judge_exception

MOST_NOTES = 3
# A cause comes before what follows from it.
_ORDER = (
    *("cpu/missing-feature", "library/corrupt", "library/architecture", "library/shadowed"),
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
    findings += _unexplained_exceptions(examiner, sightings, scratch)
    findings += [*judge_libraries(sightings), *examiner.device_findings(examiner.python)]
    examination.findings = [*findings, *examiner.model_note(findings)]
    return examination


def of_paths(paths: Sequence[str], examiner: Examiner, scratch: str) -> Examination:
    gatherer = Gatherer(scratch)
    for path in paths:
        gatherer.add(path)
    examination, scan = _scan(gatherer, examiner)
    findings = judge_libraries(scan.sightings)
    if examiner.cpu and AES not in examiner.cpu.features:
        holders = (path for elf, path in scan.files.items() if elf.defines(b"vslNewStream"))
        holder = mkl_among(scan.files.values()) or next(holders, None)
        findings += filter(
            None, [examiner.ars5_failure(library=holder and gatherer.labels(holder))]
        )
    environments = [s.python for s in gatherer.subjects if s.python and s.focus is None]
    examination.python = next(iter(environments), None)
    if examination.python:
        findings += examiner.device_findings(examination.python, not_to_load=scan.files)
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


def _unexplained_exceptions(
    examiner: Examiner, sightings: Sequence[Sighting], scratch: str
) -> list[Finding]:
    raised = [probe for probe in examiner.prober.results if probe.state == "raised"]
    if not raised:
        return []
    from firstfault.doctor import causes, symptoms

    clues = {clue for s in sightings if s.is_loaded for clue in clues_of(s.fault)}
    findings = []
    for probe in raised:
        known = symptoms.recognise(probe.detail)
        if not known:
            findings.append(judge_exception(probe))
        elif not clues & {symptom.clue for symptom in known}:
            diagnosis = causes.diagnose(known[0], causes.FailureSnapshot(), examiner, scratch)
            seen = f"A test of {probe.name} failed here."
            findings += [
                replace(f, cause=f"{seen} {f.cause}", severity=Severity.ERROR, reproduced=True)
                for f in diagnosis.or_decoded
            ]
    return findings
