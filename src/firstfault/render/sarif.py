"""Reports as SARIF 2.1.0, for code scanning and editors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from firstfault.findings import Finding, Location
from firstfault.findings.catalogue import RULES
from firstfault.findings.report import Report
from firstfault.render.finding import fix_text
from firstfault.render.summary import exception_of, summary


def sarif(reports: Sequence[Report]) -> dict[str, Any]:
    return {"version": "2.1.0", "runs": [_run(report) for report in reports]}


def _run(report: Report) -> dict[str, Any]:
    ids = dict.fromkeys(finding.rule for finding in report.findings)
    rules = [
        {"id": rule.id, "shortDescription": _message(rule.summary), "help": _message(rule.details)}
        for rule in filter(None, map(RULES.get, ids))
    ]
    return {
        "tool": {"driver": {"name": "firstfault", "version": report.version, "rules": rules}},
        "invocations": [_invocation(report)],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding) for finding in report.findings],
    }


def _invocation(report: Report) -> dict[str, Any]:
    """A log without results must not read as a clean run if it was none."""
    outcome = report.outcome
    is_unexplained = bool(outcome.status or outcome.signal) and not report.findings
    level = "error" if is_unexplained or not report.was_watched else "note"
    notices: list[dict[str, Any]] = [{"level": level, "message": _message(summary(report))}]
    if raised := exception_of(report):
        text, place = raised
        locations = [_location(place)] if place else []
        notices.append({"level": "error", "message": _message(text), "locations": locations})
    return {
        "executionSuccessful": report.was_watched,
        **({} if outcome.status is None else {"exitCode": outcome.status}),
        "toolExecutionNotifications": notices,
    }


def _result(finding: Finding) -> dict[str, Any]:
    parts = [finding.title, finding.cause, *([fix_text(finding.fix)] if finding.fix else [])]
    return {
        "ruleId": finding.rule,
        "level": finding.severity.value,
        "message": _message("\n\n".join(parts)),
        "locations": [_location(finding.location)] if finding.location else [],
        "relatedLocations": [
            {"id": number, "message": _message(item.role), **_location(item.location)}
            for number, item in enumerate(finding.related)
        ],
        "partialFingerprints": {"firstfault/v1": finding.id},
        "occurrenceCount": max(1, finding.count),
        "properties": {"step": finding.step, "op": finding.op, "module": finding.module},
    }


def _message(text: str) -> dict[str, str]:
    """Even in SARIF's plain text, `[a](b)` is a link and `{0}` a placeholder."""
    return {"text": re.sub(r"[{}]", r"\g<0>\g<0>", text).replace("](", "] (")}


def _location(location: Location) -> dict[str, Any]:
    try:  # A name that the locale could not decode keeps its bytes.
        uri = quote(location.file, errors="surrogateescape")
    except UnicodeEncodeError:
        uri = quote(location.file, errors="backslashreplace")
    region: dict[str, Any] = {"startLine": max(1, location.line)}
    if location.column is not None and location.end_column is not None:
        region |= {"startColumn": location.column + 1, "endColumn": location.end_column + 1}
    artifact = {"uri": f"file://{uri}" if PurePosixPath(location.file).is_absolute() else uri}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}
