"""From a cause to a finding, and from findings to a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firstfault.diff.causes import Cause, name_of
from firstfault.diff.parting import Drift
from firstfault.findings import Finding, Severity
from firstfault.findings.report import Outcome, Report, Watched
from firstfault.launch.redaction import redact_command, redact_report
from firstfault.rules import words

UNABLE_STATUS = 2
_OF_THE_LATER = 3  # Lines. With one of the earlier program, as many as a finding shows.


@dataclass(frozen=True)
class Result:
    findings: Sequence[Finding]
    curves: Sequence[Sequence[tuple[int, float]]]  # Each run's loss by step.
    verdict: str = ""  # Where there is no finding.


def finding_of(cause: Cause, step: int | None, **fields: Any) -> Finding:
    ours: dict[Any, str] = {}
    for place, role in cause.places:
        if place and len(ours) < _OF_THE_LATER:
            ours.setdefault(place, role)
    module = (cause.operation and cause.operation.module) or {}
    return words.warning(
        f"difference/{cause.kind}",
        cause.title,
        cause.text[:1].upper() + cause.text[1:],
        cause.fix,
        *ours.items(),
        *[place for place in cause.earlier if place[0]][:1],
        step=step,
        op=cause.op or (name_of(cause.operation) if cause.operation else None),
        module=module.get("name") or None,
        **fields,
    )


def after_rounding(step: int, drift: Drift, jump: int | None) -> str:
    if jump is not None:
        return f" At update {step} the losses jump apart, and no other cause was found for that."
    if drift.is_lost:
        return " It grows until the losses drift apart; no other difference shows before that."
    return f" Up to update {step}, the losses stay within {drift.so_far:.1g} of each other."


def report_of(result: Result, commands: Mapping[str, Sequence[str]]) -> Report:
    has_alarm = any(finding.severity is not Severity.NOTE for finding in result.findings)
    report = Report(
        command="diff",
        environment={**_shown(commands), "verdict": result.verdict or None},
        outcome=Outcome(status=int(has_alarm), complete=True),
        findings=tuple(result.findings),
    )
    return redact_report(report, [word for command in commands.values() for word in command])


def unable(reason: str, commands: Mapping[str, Sequence[str]]) -> Report:
    report = Report(
        command="diff",
        environment=_shown(commands),
        outcome=Outcome(status=UNABLE_STATUS),
        watched=Watched(gaps=(reason,)),
    )
    return redact_report(report, [word for command in commands.values() for word in command])


def _shown(commands: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    return {name: redact_command(command) for name, command in commands.items()}
