"""The line that ends a run: what was found, what was watched, and what could not be."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

from firstfault.findings import Location, Severity
from firstfault.findings.report import CUT_OFF, ENDED, Report
from firstfault.rules.words import count, tally

_SILENT = ("ineffective/", "misuse/", "leak/", "learning/")
_CASUALTIES = {"process": "One of its processes", "thread": "One of its threads"}
_LONGEST_MESSAGE = 200


def summary(report: Report) -> str:
    if report.command == "compare":
        from firstfault.render import divergence

        return divergence.summary(report)
    if report.command == "diff":
        from firstfault.render import difference

        return difference.summary(report)
    if report.command == "doctor":
        from firstfault.render import doctor

        return doctor.summary(report)
    if report.command == "replay":
        if not report.outcome.complete:
            return "nothing was run again."
        verdict = "reproduced" if report.outcome.status else "did not reproduce"
        return f"the fault {verdict} with {report.watched.framework}."
    parts = [_found(report), _interventions(report), _ending(report), _watched(report)]
    return " ".join(filter(None, [*parts, _gate(report)]))


def exception_of(report: Report) -> tuple[str, Location | None] | None:
    """Its type and text as a traceback gives them, and the user's line."""
    exception = report.outcome.exception
    if not exception:
        return None
    text = ": ".join(str(part) for part in map(exception.get, ("type", "message")) if part)
    try:
        return text, Location.from_json(exception.get("location") or {})
    except ValueError:
        return text, None


def _interventions(report: Report) -> str:
    counts = Counter(intervention.action for intervention in report.interventions)
    deeds = " and ".join(count(number, action) for action, number in counts.items())
    return f"Made {deeds}." if deeds else ""


def _found(report: Report) -> str:
    outcome = report.outcome
    went_well = not (outcome.status or outcome.signal or outcome.stopped or outcome.exception)
    nothing = "no fault found" if went_well and report.was_watched else ""
    found = tally(report.findings, report.watched.silenced) or nothing
    return found and f"{found}{'' if outcome.state == ENDED else ' so far'}."


def _ending(report: Report) -> str:
    outcome = report.outcome
    if outcome.state == CUT_OFF:
        return "The run was cut off before its end; this is what was known by then."
    if outcome.state != ENDED:
        return "The run has not ended."
    if outcome.stopped:
        return "The program was stopped."
    if outcome.signal:
        return f"The program ended with {outcome.signal}."
    if outcome.exception:
        return _raised(report, outcome.exception)
    if outcome.status and not outcome.failed_gate:
        return f"The program ended with status {outcome.status}."
    return ""


def _raised(report: Report, exception: Mapping[str, Any]) -> str:
    who = _CASUALTIES.get(str(exception.get("ended")), "The program")
    step = exception.get("step")
    ending = f"{who} ended with {exception.get('type')}{'' if step is None else f' at step {step}'}"
    if any(finding.severity is Severity.ERROR for finding in report.findings):
        return f"{ending}."
    _, place = exception_of(report) or ("", None)
    ending += f" ({place.file}:{place.line})" if place else ""
    said = textwrap.shorten(
        str(exception.get("message") or ""), _LONGEST_MESSAGE, placeholder="..."
    )
    return f"{ending}: {said}".rstrip(":. ") + "."


def _gate(report: Report) -> str:
    if report.outcome.failed_gate and not report.was_watched:
        return "A run that was not watched to its end fails --fail-on."
    return ""


def _watched(report: Report) -> str:
    watched = report.watched
    gaps = "; ".join(watched.gaps)
    has_ended = report.outcome.state == ENDED
    if not (has_ended or watched.framework or gaps):
        return "No training had been seen."
    if not watched.processes:
        return f"Nothing was watched: {gaps}."
    if not watched.framework:
        return f"Watched for crashes only: {gaps}."
    seen = f"{count(watched.updates, 'update')} and {count(watched.model_calls, 'model call')}"
    seen += f" on {count(watched.ranks, 'rank')}" if watched.ranks else ""
    audits = [c for c in report.checks if has_ended and c.rule.startswith(_SILENT)]
    made = sum(check.state != "skipped" for check in audits)
    silent = f"; {made} of {len(audits)} checks for silent faults applied" if audits else ""
    text = f"Watched {seen} ({watched.framework}) for NaNs, bad indices and crashes{silent}."
    return f"{text} Not watched: {gaps}." if gaps else text
