"""Examine a program that has run, from its loader's trace and from what it printed."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from firstfault.doctor import causes, modules, symptoms, tracebacks
from firstfault.doctor.causes import FailureSnapshot
from firstfault.doctor.examination import Examination
from firstfault.doctor.examiner import Examiner
from firstfault.doctor.loader import Search
from firstfault.doctor.packages import PythonEnvironment
from firstfault.doctor.probing import environment_of
from firstfault.doctor.scan import RealProcess, Scanner
from firstfault.doctor.subjects import Gatherer
from firstfault.doctor.trace import Image
from firstfault.findings import Finding, Severity
from firstfault.observations.library import Displaced, OpenMpRuntimes, Sighting
from firstfault.observations.limits import Limits
from firstfault.observations.package import Case, Failure
from firstfault.observations.symptom import Symptom, Topic
from firstfault.rules.exit import judge_exit
from firstfault.rules.package import judge_packages

_MOST_REPLAYS = 24
_MOST_SYMPTOMS = 4
_INTERPRETER = re.compile(r"(^|/)python[\d.]*t?$")


@dataclass(frozen=True, kw_only=True)
class Traced:
    returncode: int
    signal: str | None
    images: Sequence[Image]
    symptoms: Sequence[Symptom]
    jars: Sequence[str]
    limits: Limits | None = None
    has_own_limits: bool = False  # Otherwise they are those that it was started with.
    failure: Failure | None = None  # The exception that it ended with.
    last_words: str = ""  # Its exception, or else its last line.
    imports: Sequence[str] = ()  # All that it did, if it only imported modules.
    gaps: Sequence[str] = ()


def of_program(traced: Traced, examiner: Examiner, scratch: str) -> Examination:
    examination = Examination(gaps=list(traced.gaps), archives=len(traced.jars))
    loaded = {request.path for image in traced.images for request in image.loaded if request.path}
    examination.files = len(loaded)
    elves = filter(None, map(examiner.files.get, sorted(loaded)))
    examination.libraries = {elf.soname: elf for elf in elves if elf.soname}
    if not traced.images:
        reason = (
            examiner.unsupported or "the program is static or setuid, so the loader kept no log"
        )
        examination.gaps.append(f"what was loaded: {reason}")
    if python := _python_of(traced, examiner):
        examiner.adopt(python)
        examination.python = python
    findings = []
    if traced.returncode and traced.failure and python:
        findings = list(filter(None, [modules.judge(traced.failure, python)]))
    if findings:  # The package whose import it broke is not at fault.
        traced = replace(
            traced, symptoms=[s for s in traced.symptoms if s.topic is not Topic.IMPORT]
        )
    findings += _failures(traced, examiner, scratch, is_explained=bool(findings))
    if not examiner.unsupported:
        findings += examiner.judge(list(_conflicts(traced, examiner, scratch)), python)
    if traced.returncode and all(finding.severity is not Severity.ERROR for finding in findings):
        findings += _unexplained(traced, examiner, python)
    examination.findings = [*findings, *examiner.model_note(findings)]
    return examination


def _failures(
    traced: Traced, examiner: Examiner, scratch: str, *, is_explained: bool
) -> Iterator[Finding]:
    known = [*traced.symptoms, *symptoms.recognise(traced.signal or "")]
    known.sort(key=lambda symptom: symptom.is_survived)
    remark = "The program still ended with status 0."
    if traced.returncode:
        remark = "The program went on after this, and nothing ties it to the failure."
    for symptom in known[:_MOST_SYMPTOMS]:
        diagnosis = causes.diagnose(
            symptom, _snapshot(symptom, traced, examiner), examiner, scratch
        )
        is_certain = (traced.returncode and not symptom.is_survived) or (
            diagnosis.findings and symptom.topic is Topic.AES
        )
        for finding in diagnosis.or_decoded:
            yield finding if is_certain else _as_note(finding, remark)
    last = traced.images[-1] if traced.images else None
    if (
        traced.returncode
        and not (known or is_explained)
        and last
        and last.requests[-1] in last.unmet
    ):
        # Programs try optional libraries all the time, so this proves nothing.
        for symptom in symptoms.recognise(
            f"{last.requests[-1].name}: cannot open shared object file"
        ):
            diagnosis = causes.diagnose(
                symptom, _snapshot(symptom, traced, examiner), examiner, scratch
            )
            remark = (
                "It is the last thing that the program tried to load before it failed. It may be "
                "optional, and the failure may have another cause."
            )
            yield from (_as_note(finding, remark) for finding in diagnosis.findings)


def _python_of(traced: Traced, examiner: Examiner) -> PythonEnvironment | None:
    """Of the interpreter that loaded most. A start script may have added to its path."""
    images = [image for image in traced.images if _INTERPRETER.search(image.program)]
    program = _program(max(images, key=lambda image: len(image.requests))) if images else None
    python = environment_of(program, examiner.prober.limit_s) if program else None
    if python is None:
        return None
    files = (file for s in traced.symptoms if s.failure for file in s.failure.files)
    sites = (site for site in map(tracebacks.site_of, files) if site and os.path.isdir(site))
    added = [site for site in dict.fromkeys(sites) if site not in python.sites]
    return replace(python, sites=(*added, *python.sites))


def _unexplained(
    traced: Traced, examiner: Examiner, python: PythonEnvironment | None
) -> Iterator[Finding]:
    """A command that failed is never called clean."""
    review = examiner.review(python) if python else None
    if case := review and review.blame(Failure(message=traced.last_words)):
        yield from judge_packages([case])
        return
    status = traced.returncode
    yield judge_exit(status, traced.signal, traced.last_words, is_python=bool(python))
    remark = "Nothing ties it to the failure."
    for finding in judge_packages(Case(f) for _, f in (review.suspects if review else ())):
        yield from [_as_note(finding, remark)] if finding.severity is Severity.WARNING else []


def _as_note(finding: Finding, aftermath: str) -> Finding:
    return replace(finding, severity=Severity.NOTE, aftermath=aftermath)


def _snapshot(symptom: Symptom, traced: Traced, examiner: Examiner) -> FailureSnapshot:
    """Of the process that the error is most likely from."""

    def failures(image: Image) -> list[str]:
        unmet = [r for r in image.unmet if symptom.missing in (None, r.name) and not r.is_dlopen]
        undone = [r for r in image.requests if r.is_undone and symptom.missing is None]
        roots = [r.root.path if r.root else _program(image) for r in [*unmet, *undone]]
        return [path for path in reversed(roots) if path]

    def fit(image: Image) -> tuple[bool, bool, int]:
        is_named = any(request.name == symptom.missing for request in image.unmet)
        return is_named, bool(failures(image)) or not image.has_started, len(image.requests)

    image = max(traced.images, key=fit, default=Image(""))
    loaded = [request.path for request in image.loaded if request.path and image.has_started]
    unmet = {os.path.basename(r.name) for one in traced.images for r in one.unmet}
    return FailureSnapshot(
        is_hearsay=bool(symptom.missing) and os.path.basename(symptom.missing or "") not in unmet,
        process=RealProcess(program=_program(image), loaded=loaded),
        suspects=failures(image),
        jars=traced.jars,
        imports=traced.imports,
        limits=traced.limits,
        has_own_limits=traced.has_own_limits,
        variables=_variables(image, examiner),
        observed=_observed(image, examiner),
    )


def _conflicts(traced: Traced, examiner: Examiner, scratch: str) -> Iterator[Sighting]:
    """Replay each process's loads on paper, held to what the real loader chose."""
    distinct = {tuple(request.path for request in image.loaded): image for image in traced.images}
    largest = sorted(distinct.values(), key=lambda image: -len(image.requests))
    for image in largest[:_MOST_REPLAYS]:
        gatherer, searcher = Gatherer(scratch), examiner.searcher(_variables(image, examiner))
        searcher.observed = _observed(image, examiner)
        opened = [request.path for request in image.loaded if request.is_dlopen]
        for path in dict.fromkeys(filter(None, [_program(image), *opened])):
            if examiner.files.get(path):
                gatherer.add_file(path)
        if traced.jars and image is largest[0]:
            gatherer.add_together(traced.jars)
        used = {os.path.realpath(request.path or "") for request in image.loaded}
        for sighting in Scanner(gatherer, searcher).run().sightings:
            fault = sighting.fault
            if isinstance(fault, Displaced):
                is_real = os.path.realpath(fault.used) in used
                if is_real and os.path.realpath(fault.intended.file) not in used:
                    yield Sighting(fault)
            elif isinstance(fault, OpenMpRuntimes) and os.path.realpath(fault.other) in used:
                # Had they both started, the program would have said so.
                yield Sighting(replace(fault, tolerated=fault.tolerated or not traced.returncode))


def _program(image: Image) -> str | None:
    found = shutil.which(image.program) if image.program else None
    return os.path.abspath(found) if found else None


def _variables(image: Image, examiner: Examiner) -> dict[str, str]:
    """A start script may have set the search path."""
    return {**examiner.variables, "LD_LIBRARY_PATH": image.library_path or ""}


def _observed(image: Image, examiner: Examiner) -> dict[str, Search]:
    return {
        request.name: Search(request.path, request.route)
        for request in image.loaded
        if request.path and examiner.files.get(request.path)
    }
