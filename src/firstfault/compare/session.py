"""One comparison, from the arguments to the report."""

from __future__ import annotations

import math
import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from firstfault.compare.building import built, is_paddle
from firstfault.compare.job import GRAPHS_ARE_FOR, Job, backend, require
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError
from firstfault.findings import Severity
from firstfault.findings.catalogue.divergence import RULES
from firstfault.findings.report import Check, Outcome, Report, Watched
from firstfault.launch import machine
from firstfault.launch.capsules import Capsules
from firstfault.launch.redaction import redact_command, redact_report
from firstfault.observations.divergence import Comparison
from firstfault.rules.divergence.checks import checks_of, verdict
from firstfault.rules.divergence.faults import findings_of
from firstfault.storage.operation_table import Row, rows_of, write_rows

UNABLE = 2


@dataclass(frozen=True, kw_only=True)
class Request:
    subject: Target
    candidate: Target
    inputs: Sequence[Any] = ()
    tolerance: float | None = None
    backward: bool = False
    graphs: int | None = None

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise UsageError(f"the tolerance must be a number from 0 up, not {self.tolerance}")
        if self.graphs is not None and (type(self.graphs) is not int or self.graphs < 1):
            raise UsageError(
                f"the number of graphs must be a whole one from 1 up, not {self.graphs}"
            )
        for given in self.inputs:
            if isinstance(given, Path) and not os.path.isfile(given):
                if os.path.exists(given):  # It is read more than once, which a pipe cannot be.
                    raise UsageError(f"the input {given} is not a regular file")
                raise UsageError(f"there is no input file {given}")


def compare(
    request: Request, out: Path | None, progress: Callable[[str], None]
) -> tuple[Report, list[Row]]:
    """Writes the operations and the capsule of the worst input into `out`, but not the report."""
    with tempfile.TemporaryDirectory(prefix="firstfault-") as folder:
        scratch, prefix = Path(folder), ""
        job = Job(
            scratch=scratch,
            out=scratch / "out" if out else None,
            tolerance=request.tolerance,
            backward=request.backward,
            graphs=request.graphs,
            progress=lambda text: progress(prefix + text),
        )
        comparer = _comparer(request, job)
        results: dict[str, Comparison] = {}
        for number, given in enumerate(request.inputs or [None]):
            name = _name_of(given, number, request, results)
            prefix = f"{name}: " if len(request.inputs) > 1 else ""
            (scratch / "out").mkdir()
            results[name] = comparer(given)
            (scratch / "out").rename(scratch / f"out-{number}")
        worst = max(results, key=lambda n: (bool(results[n].faults), _badness(results[n])))
        if out:
            with suppress(OSError):
                kept = scratch / f"out-{list(results).index(worst)}"
                shutil.copytree(kept, out, dirs_exist_ok=True)
    report, rows = _report(request, results, worst), rows_of(results[worst])
    if out:
        capsules = Capsules(out)
        report = replace(report, findings=tuple(map(capsules.kept, report.findings)))
        capsules.drop_drafts()
        with suppress(OSError):  # The report says so itself if the folder cannot be written.
            write_rows(out, rows)
    return report, rows


def unable(
    words: Sequence[str], candidate: str, reason: str, internal_error: str | None = None
) -> Report:
    facts = {
        "subject": _shown(words),
        "candidate": _shown([candidate]),
        "summary": f"nothing was compared: {reason}",
    }
    report = Report(
        command="compare",
        environment={**_environment(), "comparison": facts, "internal_error": internal_error},
        outcome=Outcome(status=UNABLE),
        watched=Watched(gaps=(reason,)),
        checks=tuple(Check(rule.id, "skipped", reason) for rule in RULES),
    )
    return redact_report(report, [*words, candidate])


def _comparer(request: Request, job: Job) -> Comparer:
    require("numpy", purpose="`compare`")
    subject, candidate = request.subject, request.candidate
    if subject.form in (Form.GGML, Form.COMMAND):
        name = "ggml"
    elif job.graphs:
        raise UsageError(GRAPHS_ARE_FOR)
    elif subject.form is Form.ONNX:
        require("onnx", "onnxruntime", purpose="an ONNX model")
        name = "onnx"
    elif candidate.form is Form.DEVICE:
        raise UsageError(f"there is no candidate `{candidate.name}` for this model; {Target.HINT}")
    else:
        job.progress("loading the model")
        modules: dict[Path, ModuleType] = {}
        subject, candidate = built(subject, modules), built(candidate, modules)
        name = "paddle" if is_paddle(subject) or is_paddle(candidate) else "torch"
        if Form.PRETRAINED in (subject.form, candidate.form):
            require("torch", "transformers", purpose="a Transformers model")
    if job.backward and name != "torch":
        raise UsageError("--backward is for PyTorch models")
    comparer: Comparer = backend(f"{name}.comparing").comparer(subject, candidate, job)
    return comparer


def _name_of(given: Any, number: int, request: Request, taken: dict[str, Comparison]) -> str:
    if given is None:
        has_one = request.subject.form in (Form.FUNCTION, Form.OBJECT, Form.COMMAND)
        return "its own input" if has_one else "a made-up input"
    is_named = isinstance(given, Path) and str(given) not in taken
    return str(given) if is_named else f"input {number}"


def _badness(comparison: Comparison) -> tuple[float, int]:
    difference = comparison.output.difference
    return difference.error, difference.nans + difference.infinities


def _report(request: Request, results: dict[str, Comparison], worst: str) -> Report:
    comparison = results[worst]
    findings = findings_of(results, worst)
    is_alarm = any(finding.severity is not Severity.NOTE for finding in findings)
    places = Counter(row.operation.ran_on for row in comparison.operations)
    command = request.subject.value if request.subject.form is Form.COMMAND else ()
    facts = {
        "subject": _shown(command) if command else request.subject.name,
        "candidate": request.candidate.name,
        "summary": verdict(results, worst, findings),
        "worst_input": worst,
        "inputs": [
            {
                "name": name,
                "output": result.output.name,
                "error": result.output.difference.error,
                **asdict(result.output.difference),
                "top_choices": result.output.top_choices,
                "transcripts": result.output.transcripts,
                "faults": len(result.faults),
            }
            for name, result in results.items()
        ],
        "limit": comparison.limit,
        "operations": len(comparison.operations),
        "ran_on": dict(places),
    }
    versions = dict(comparison.versions)
    report = Report(
        command="compare",
        environment={
            **_environment(),
            "frameworks": versions,
            "comparison": facts,
            "internal_error": None,
        },
        outcome=Outcome(status=int(is_alarm), complete=True),
        watched=Watched(
            processes=1,
            framework=", ".join(f"{name} {version}" for name, version in versions.items()),
            gaps=comparison.gaps,
        ),
        checks=checks_of(comparison, findings),
        findings=findings,
    )
    return redact_report(report, command)


def _environment() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "executable": sys.executable,
        "platform": platform.platform(),
        "devices": [{"type": "cpu", "name": machine.cpu_model(), "cores": os.cpu_count()}],
    }


def _shown(command: Sequence[str]) -> str:
    return shlex.join(redact_command(command))
