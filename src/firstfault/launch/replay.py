"""Run a capsule in a child process, and report what came of it."""

from __future__ import annotations

import json
import os
import platform
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity
from firstfault.findings.report import Check, Outcome, Report, Watched
from firstfault.launch import machine, output_folder
from firstfault.launch.command import INJECTED
from firstfault.launch.redaction import redact_report
from firstfault.rules import words
from firstfault.rules.divergence.replay import replayed
from firstfault.storage.capsule_folder import RAISES, Capsule, ComparedCapsule, Program

TIME_LIMIT_S = 120
_RUNNERS = {"torch": "firstfault.frameworks.torch.capsule.rerun"}
_COMPARED_RUNNER = "firstfault.compare.rerun"
_PACKAGES = {"torch": "PyTorch", "numpy": "NumPy"}
_ENTRY = Path(INJECTED, "sitecustomize.py")


def replay(capsule: Capsule | ComparedCapsule, path: Path, python: str) -> Report:
    if isinstance(capsule, ComparedCapsule):
        # ggml and PyTorch's compiler load code from the working folder, which may be the capsule.
        with output_folder.scratch() as empty:
            answer = _ask(_COMPARED_RUNNER, path, os.path.abspath(python), empty)
        finding = replayed(capsule.finding, answer)
        source: Capsule | Program | None = capsule.program
    else:
        if capsule.framework not in _RUNNERS:
            raise UsageError(
                f"{path} is for {capsule.framework}, which this firstfault cannot replay"
            )
        answer = _ask(_RUNNERS[capsule.framework], path, python)
        if all("error" in answer[program] for program in ("path", "smallest")):
            raise UsageError(f"{path} cannot run here: {answer['smallest']['error']}")
        finding, source = _judged(capsule, answer), capsule
    versions = {source.framework: answer["framework_version"]} if source else {}
    if source:
        machines = (
            f"Here: {source.framework} {answer['framework_version']} on {answer['device']}. "
            f"There: {source.framework} {source.framework_version} on {source.device}. "
            "The rest of this finding is as that run stored it."
        )
        finding = replace(finding, aftermath=f"{finding.aftermath} {machines}")
        check = Check(finding.rule, "failed" if finding.reproduced else "passed")
    else:
        check = Check(finding.rule, "skipped", "the capsule holds no operation to run")
    if finding.reproduced is False:
        finding = replace(finding, severity=Severity.NOTE)
    report = Report(
        command="replay",
        environment={
            "executable": python,
            "platform": platform.platform(),
            "frameworks": versions,
            "devices": [{"type": "cpu", "name": machine.cpu_model()}],
            "internal_error": None,
        },
        outcome=Outcome(status=int(finding.reproduced is not False), complete=bool(source)),
        watched=Watched(processes=1, framework=" ".join(*versions.items()) if source else None),
        checks=(check,),
        findings=(replace(finding, capsule=None, saved=None),),
    )
    return redact_report(report)


def _ask(runner: str, path: Path, python: str, folder: str | None = None) -> Any:
    command = [python, str(_ENTRY), runner, str(path.absolute())]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"the replay of {path} took over {TIME_LIMIT_S} s") from None
    except OSError as error:
        raise UsageError(f"cannot start {python}: {error.strerror}") from None
    for package, name in _PACKAGES.items():
        if f"No module named '{package}'" in done.stderr:
            raise UsageError(f"{python} has no {name}; install it, or name another with --python")
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        last_words = "".join(done.stderr.strip().splitlines()[-1:]) or f"status {done.returncode}"
        raise UsageError(f"the replay of {path} died: {last_words}") from None
    if "refused" in answer:
        raise UsageError(f"{path} was not replayed: {answer['refused']}")
    return answer


def _judged(capsule: Capsule, answer: Any) -> Finding:
    whole, alone = (capsule.fault in answer[p].get("gave", ()) for p in ("path", "smallest"))
    last = f"`{capsule.path[-1].op}`"
    fault = "refuses the index" if capsule.fault == RAISES else f"gives {capsule.fault}"
    ran = words.count(len(capsule.path), "operation")
    if whole:
        outcome = f"Reproduced: {ran} ran on the stored tensors, and the last, {last}, {fault}."
    elif alone:
        outcome = (
            f"Reproduced in part: {last} {fault} on its stored operands, but not on those that "
            "the operations before it compute here."
        )
    else:
        outcome = f"Did not reproduce: in the run, {last} {fault}, and here it does not."
    finding = capsule.finding
    return replace(
        finding,
        reproduced=whole or alone,
        aftermath=outcome,
        evidence={**finding.evidence, "replay": {p: answer[p] for p in ("path", "smallest")}},
    )
