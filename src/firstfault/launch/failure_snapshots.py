"""Have doctor look into what the watched processes took down when they failed."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from firstfault.doctor import modules, symptoms, tracebacks
from firstfault.doctor.packages import running_environment
from firstfault.doctor.tracebacks import Raised
from firstfault.findings import Finding, Location, Severity
from firstfault.launch import output_folder
from firstfault.observations.limits import Limits
from firstfault.observations.symptom import Symptom, Topic
from firstfault.rules import words

_MOST_SNAPSHOTS = 4
_PROBE_LIMIT_S = 30
_LONGEST_HEAD = 200
_WEAK = (Topic.SHARED_MEMORY, Topic.IMPORT)


def diagnose(files: Sequence[bytes], *, failed: bool, is_explained: bool) -> list[Finding]:
    """`is_explained`: the run has its cause already, so a code that is merely decoded adds none."""
    snapshots: dict[tuple[str, ...], tuple[dict[str, Any], list[Symptom]]] = {}
    findings: dict[tuple[str, str | None], Finding] = {}
    for line in (line for file in files for line in file.splitlines()):
        with suppress(ValueError):  # A line that a full disk cut short.
            snapshot = json.loads(line)
            if failed and not is_explained and (of_module := _of_module(snapshot)):
                findings.setdefault((of_module.rule, of_module.module), of_module)
                continue
            has_mkl = any("/libmkl_" in path for path in snapshot["loaded"])
            text = (
                "VSL_RNG_ERROR_ARS5_NOT_SUPPORTED" if snapshot["holds_status"] else snapshot["text"]
            )
            known = symptoms.recognise(text or "", mkl_is_loaded=has_mkl, raised=_raised(snapshot))
            known = [symptom for symptom in known if not symptom.is_harmless]
            # A death or an exception that has its own finding says more than these would.
            known = [s for s in known if not (is_explained and s.topic in _WEAK)][:1]
            if known or snapshot["generators"]:
                snapshots.setdefault(tuple(symptom.title for symptom in known), (snapshot, known))
    for snapshot, known in sorted(snapshots.values(), key=lambda pair: not pair[1])[
        :_MOST_SNAPSHOTS
    ]:
        for finding in _look_into(snapshot, known, is_explained):
            shown = finding if failed else replace(finding, severity=Severity.NOTE)
            findings.setdefault((finding.rule, finding.op), shown)
    return list(findings.values())


def _of_module(snapshot: dict[str, Any]) -> Finding | None:
    if not (root := tracebacks.root_failure(_raised(snapshot))):
        return None
    prefix, interpreter, version = snapshot["python"]
    python = running_environment(prefix, interpreter, version, snapshot["import_path"])
    finding = modules.judge(root[1], python)
    return finding and _placed(finding, snapshot)


def _placed(finding: Finding, snapshot: dict[str, Any]) -> Finding:
    places = [Location.from_json(place) for place in snapshot["places"]]
    place = places[0] if places else None
    related = words.related(place, words.called_from(places[1:]))
    return replace(finding, location=place, label="the error came here", related=related)


def _raised(snapshot: dict[str, Any]) -> list[Raised]:
    """Each exception, with the place of its message in the snapshot's text."""
    raised, start = [], 0
    for frames, message, is_cause in snapshot["raised"]:
        start = max(start, snapshot["text"].find(message[:_LONGEST_HEAD], start))
        raised.append(Raised(start, frames, message.strip().partition("\n")[0], is_cause))
    return raised


def _look_into(
    snapshot: dict[str, Any], known: list[Symptom], is_explained: bool
) -> Iterator[Finding]:
    # Most failures are not native, and never come this far.
    from firstfault.doctor import causes
    from firstfault.doctor.examiner import Examiner
    from firstfault.doctor.names import Labels
    from firstfault.doctor.probing import Ending, as_probe
    from firstfault.doctor.scan import RealProcess
    from firstfault.observations.cpu import Cpu

    prefix, interpreter, version = snapshot["python"]
    facts: dict[str, Any] = {
        name: frozenset(value) if isinstance(value, list) else value
        for name, value in (snapshot["cpu"] or {}).items()
    }
    cpu = Cpu(**facts) if facts else None
    python = running_environment(prefix, interpreter, version, snapshot["import_path"])
    examiner = Examiner(
        cpu=cpu, variables=snapshot["variables"], python=python, limit_s=_PROBE_LIMIT_S
    )
    examiner.prober.results += [
        as_probe(f"MKL {name}", Labels()(path), Ending(answer=answer))
        for name, (path, answer) in snapshot["generators"].items()
    ]
    if not known:
        if finding := examiner.ars5_failure():
            is_of_another_cause = snapshot["text"] is not None or is_explained
            yield replace(
                finding,
                severity=Severity.NOTE if is_of_another_cause else Severity.WARNING,
                aftermath="The program used this part of MKL; its generator is not known.",
            )
        return
    setting = causes.FailureSnapshot(
        process=RealProcess(program=interpreter, loaded=snapshot["loaded"]),
        suspects=[path for path in snapshot["files"] if os.path.isfile(path)],
        limits=Limits(**snapshot["limits"]),
        has_own_limits=True,
        may_probe=False,
    )
    with output_folder.scratch() as scratch:
        diagnosis = causes.diagnose(known[0], setting, examiner, scratch)
    for finding in diagnosis.findings if is_explained else diagnosis.or_decoded:
        yield _placed(finding, snapshot)
