"""Reports as SARIF 2.1.0, for code scanning and editors."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from firstfault.findings import Finding, Location
from firstfault.findings.catalogue import RULES
from firstfault.findings.report import Report
from firstfault.observations.library import UNKNOWN_FILE
from firstfault.render.finding import fix_text
from firstfault.render.summary import exception_of, summary

_FILE = re.compile(r"[^-].*\.(py(:\w+)?|sh|ipynb|onnx|gguf|bin|jar)")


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
        "results": [_result(finding, report) for finding in report.findings],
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


def _result(finding: Finding, report: Report) -> dict[str, Any]:
    parts = [finding.title, finding.cause, *([fix_text(finding.fix)] if finding.fix else [])]
    return {
        "ruleId": finding.rule,
        "level": finding.severity.value,
        "message": _message("\n\n".join(parts)),
        "locations": [_location(finding.location or _stand_in(finding, report))],
        "relatedLocations": [
            {"id": number, "message": _message(item.role), **_location(item.location)}
            for number, item in enumerate(finding.related)
        ],
        "partialFingerprints": {"firstfault/v1": finding.id},
        "occurrenceCount": max(1, finding.count),
        "properties": {"step": finding.step, "op": finding.op, "module": finding.module},
    }


def _stand_in(finding: Finding, report: Report) -> Location:
    """GitHub refuses a whole log if one result has no location. This is the nearest file."""
    if finding.related:
        return finding.related[0].location
    facts = report.environment
    given = [*_words(facts.get("comparison"), "candidate", "subject"), *_words(facts, "command")]
    nearest = [
        None if finding.evidence.get("file") == UNKNOWN_FILE else finding.evidence.get("file"),
        *(word for word in given if isinstance(word, str) and _FILE.fullmatch(word)),
        *_words(facts.get("examined"), "paths"),
        facts.get("executable"),
    ]
    file = next((file for file in nearest if file and isinstance(file, str)), "report.json")
    # Without the member of an archive, or the function of a script.
    return Location(re.sub(r"!/.*|(?<=\.py):\w+$", "", file), 1)


def _words(facts: Any, *keys: str) -> list[Any]:
    values = [facts.get(key) for key in keys] if isinstance(facts, Mapping) else []
    lists = [value.split() if isinstance(value, str) else value for value in values]
    return [word for words in lists if isinstance(words, list | tuple) for word in words]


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
