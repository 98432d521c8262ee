"""The line that ends a run: what was found, what was watched, and what could not be."""

from __future__ import annotations

from collections import Counter

from firstfault.findings.report import Report
from firstfault.rules.words import count, tally
from firstfault.watched.settings import STOPPED_STATUS

_SILENT = ("ineffective/", "misuse/", "leak/")


def summary(report: Report) -> str:
    if report.command == "compare":
        from firstfault.render import divergence

        return divergence.summary(report)
    if report.command == "doctor":
        from firstfault.render import doctor

        return doctor.summary(report)
    if report.command == "replay":
        if not report.outcome.complete:
            return "nothing was run again."
        verdict = "reproduced" if report.outcome.status else "did not reproduce"
        return f"the fault {verdict} with {report.watched.framework}."
    parts = [_found(report), _interventions(report), _ending(report), _watched(report)]
    return " ".join(filter(None, parts))


def _interventions(report: Report) -> str:
    counts = Counter(intervention.action for intervention in report.interventions)
    deeds = " and ".join(count(number, action) for action, number in counts.items())
    return f"Made {deeds}." if deeds else ""


def _found(report: Report) -> str:
    outcome = report.outcome
    is_unheard = outcome.status == STOPPED_STATUS and not outcome.complete  # The process said why.
    if (is_unheard or not report.watched.processes) and not report.findings:
        return ""
    return (tally(report.findings, report.watched.silenced) or "no fault found") + "."


def _ending(report: Report) -> str:
    outcome = report.outcome
    if outcome.stopped:
        return "The program was stopped."
    if outcome.signal:
        return f"The program ended with {outcome.signal}."
    if outcome.exception:
        step = outcome.exception.get("step")
        when = "" if step is None else f" at step {step}"
        return f"The program ended with {outcome.exception.get('type')}{when}."
    return ""


def _watched(report: Report) -> str:
    watched = report.watched
    gaps = "; ".join(watched.gaps)
    if not watched.processes:
        return f"Nothing was watched: {gaps}."
    if not watched.framework:
        return f"Watched for crashes only: {gaps}."
    seen = f"{count(watched.updates, 'update')} and {count(watched.model_calls, 'model call')}"
    seen += f" on {count(watched.ranks, 'rank')}" if watched.ranks else ""
    audits = [c for c in report.checks if c.rule.startswith(_SILENT)]
    made = sum(check.state != "skipped" for check in audits)
    silent = f"; {made} of {len(audits)} checks for silent faults applied" if audits else ""
    text = f"Watched {seen} ({watched.framework}) for NaNs, bad indices and crashes{silent}."
    return f"{text} Not watched: {gaps}." if gaps else text
