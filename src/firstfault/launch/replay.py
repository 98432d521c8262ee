"""Run a capsule in a child process, and report what came of it."""

from __future__ import annotations

import json
import platform
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity
from firstfault.findings.report import Check, Outcome, Report, Watched
from firstfault.launch import machine
from firstfault.rules import words
from firstfault.storage.capsule_folder import RAISES, Capsule

TIME_LIMIT_S = 120
_RUNNERS = {"torch": "firstfault.frameworks.torch.capsule.rerun"}
_ENTRY = Path(__file__).with_name("entry.py")


def replay(capsule: Capsule, path: Path, python: str) -> Report:
    answer = _ask(capsule, path, python)
    if "refused" in answer:
        raise UsageError(f"{path} was not replayed: {answer['refused']}")
    if all("error" in answer[program] for program in ("path", "smallest")):
        raise UsageError(f"{path} cannot run here: {answer['smallest']['error']}")
    finding = _judged(capsule, answer)
    name, version = capsule.framework, answer["framework_version"]
    return Report(
        command="replay",
        environment={
            "executable": python,
            "platform": platform.platform(),
            "frameworks": {name: version},
            "devices": [{"type": "cpu", "name": machine.cpu_model()}],
            "internal_error": None,
        },
        outcome=Outcome(status=int(bool(finding.reproduced)), complete=True),
        watched=Watched(processes=1, framework=f"{name} {version}"),
        checks=(Check(finding.rule, "failed" if finding.reproduced else "passed"),),
        findings=(finding,),
    )


def _ask(capsule: Capsule, path: Path, python: str) -> Any:
    if capsule.framework not in _RUNNERS:
        raise UsageError(f"{path} is for {capsule.framework}, which this firstfault cannot replay")
    command = [python, str(_ENTRY), _RUNNERS[capsule.framework], str(path.absolute())]
    try:
        done = subprocess.run(
            command,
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
    if f"No module named '{capsule.framework}'" in done.stderr:
        raise UsageError(f"{python} has no PyTorch; install it, or name another with --python")
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        last_words = "".join(done.stderr.strip().splitlines()[-1:]) or f"status {done.returncode}"
        raise UsageError(f"the replay of {path} died: {last_words}") from None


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
    name = capsule.framework
    machines = (
        f"Here: {name} {answer['framework_version']} on {answer['device']}. "
        f"There: {name} {capsule.framework_version} on {capsule.device}. "
        "The rest of this finding is as that run stored it."
    )
    finding = capsule.finding
    return replace(
        finding,
        severity=finding.severity if whole or alone else Severity.NOTE,
        reproduced=whole or alone,
        aftermath=f"{outcome} {machines}",
        capsule=None,
        saved=None,
        evidence={**finding.evidence, "replay": {p: answer[p] for p in ("path", "smallest")}},
    )
