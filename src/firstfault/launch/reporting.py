"""From what the collector has gathered to a report."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstfault.findings import Finding, Location, Severity
from firstfault.findings.catalogue import RULES, Needs, Rule
from firstfault.findings.finding import without_private_text
from firstfault.findings.report import ENDED, Check, MemorySample, Outcome, Report, Watched
from firstfault.launch import environment
from firstfault.launch.collector import Collector, ProcessRecord
from firstfault.launch.redaction import redact
from firstfault.launch.silencing import Silencer

if TYPE_CHECKING:
    from firstfault.observations.distributed import Job

_UNWATCHED_FRAMEWORKS = ("tensorflow", "jax")
_NOT_ATTACHED = "no Python 3.10 or later was started without -I, -E or -S"
_NO_END = "the run had not ended"
_LONGEST_MESSAGE = 500  # A watched process sends as much of its end.


def with_jobs(collector: Collector, findings: list[Finding], *, failed: bool) -> list[Finding]:
    """Add what shows when ranks are compared, and drop what only followed from another rank."""
    jobs = collector.jobs
    if not jobs:
        return findings
    from firstfault.launch.merging import missing_ranks
    from firstfault.rules.distributed import job as rules

    for job in jobs:
        has_failed = not collector.stopped and (failed or job is not jobs[-1])
        findings = rules.judge_job(job, findings, failed=has_failed)
        collector.checked |= rules.checked(job)
    collector.gaps += missing_ranks(jobs[-1])
    return list({finding.id: finding for finding in findings}.values())


def assemble(
    command: Sequence[str],
    collector: Collector,
    outcome: Outcome,
    findings: Sequence[Finding],
    silencer: Silencer,
    out: Path | None,
) -> Report:
    """With the user's secrets hidden."""
    has_ended, findings = outcome.state == ENDED, list(map(without_private_text, findings))
    last_job = collector.jobs[-1:] if has_ended else []
    ranks = sum(rank.job == collector.ranks[-1].job for rank in collector.ranks)
    checks = _checks(collector, findings, silencer)
    if not has_ended:  # What has not failed yet has not passed.
        checks = [c if c.state == "failed" else Check(c.rule, "skipped", _NO_END) for c in checks]
    report = Report(
        command="run",
        environment={
            **environment.describe(command, collector),
            "distributed": _stored(last_job[0], out, command) if last_job else None,
        },
        outcome=outcome,
        watched=_watched(collector, len(silencer.silenced), ranks, has_ended),
        checks=tuple(checks),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity is Severity.NOTE)),
        interventions=tuple(collector.interventions),
        memory=tuple(MemorySample(*sample) for sample in collector.memory_so_far()),
        modules=tuple(collector.modules.values()),
    )
    data = report.to_json()
    failure = collector.detached or next(iter(collector.failed_checks.values()), None)
    data["environment"]["internal_error"] = failure.details if failure else None
    return Report.from_json(redact(data, command))


def is_complete(collector: Collector) -> bool:
    has_missed = collector.lost or collector.unwatched or "launcher" in collector.failed_checks
    return bool(collector.processes) and not (
        collector.detached or collector.unsupported or has_missed
    )


def _stored(job: Job, out: Path | None, command: Sequence[str]) -> dict[str, Any]:
    """A node that saw only some ranks keeps them for the merge."""
    from firstfault.storage.job_file import write_job

    name = None
    if out and len(job.ranks) < job.world_size:
        with suppress(OSError):
            name = write_job(job, out, lambda data: redact(data, command))
    numbers = [rank.number for rank in job.ranks]
    return {"job": job.id, "world_size": job.world_size, "ranks": numbers, "file": name}


def unexplained(collector: Collector, findings: Sequence[Finding]) -> list[Finding]:
    """A finding for the exception that ended the program, if no error accounts for it."""
    record = _last_to_raise(collector)
    has_cause = collector.stopped or any(f.severity is Severity.ERROR for f in findings)
    if has_cause or not (
        record and record.exception and (record.has_framework or record.has_worked)
    ):
        return []
    from firstfault.rules.exception.uncaught import judge_uncaught

    raised, shown = record.exception, _exception(record, "program")
    has_waited = record.rank and record.rank.timed_out is not None  # For a rank of another node.
    if has_waited or raised.type == KeyboardInterrupt.__name__:
        return []
    lines = [*map(Location.from_json, raised.locations)]
    finding = judge_uncaught(raised.type, shown["message"], shown["step"], lines, raised.tensors)
    return [replace(finding, ranks=(record.rank.rank,) if record.rank else None)]


def last_exception(collector: Collector) -> dict[str, Any] | None:
    """That which ended the program."""
    record = _last_to_raise(collector)
    return _exception(record, "program") if record else None


def _last_to_raise(collector: Collector) -> ProcessRecord | None:
    if any(record.casualty == "test" for record in collector.records):
        return None  # Failed tests explain the status; a test's child may be meant to raise.
    failed = [record for record in collector.records if record.casualty == "program"]
    on_ranks = [record for record in failed if record.rank]  # Their launcher's only follows.
    own = [record for record in on_ranks if record.rank and record.rank.timed_out is None]
    has_died = any(rank.has_died for rank in collector.ranks)
    return next(reversed(own or ([] if has_died else on_ranks or failed)), None)


def outlived_exception(collector: Collector) -> dict[str, Any] | None:
    """That of a training which does not set the status, as in `python train.py | tee log`."""
    if any(record.casualty == "test" for record in collector.records):
        return None
    failed = [r for r in collector.records if r.exception and (r.has_framework or r.has_worked)]
    if not failed:
        return None
    return _exception(failed[-1], "thread" if failed[-1].casualty == "thread" else "process")


def _exception(record: ProcessRecord, ended: str) -> dict[str, Any]:
    assert record.exception
    message = record.exception.message
    if len(message) >= _LONGEST_MESSAGE:  # The cut may have parted a secret from its name.
        message = " ".join(["...", *message[-_LONGEST_MESSAGE:].split(None, 1)[1:]])
    return {
        "type": record.exception.type,
        "message": message,
        "ended": ended,
        "step": record.exception.step if record.counters.site else None,
        "location": next(iter(record.exception.locations), None),
    }


def _framework_problem(collector: Collector) -> str | None:
    if collector.lost:
        return collector.lost
    if not collector.processes:
        return _NOT_ATTACHED
    if collector.detached and collector.detached.is_the_devices:
        return "the device reported an error, and firstfault detached"
    if collector.detached:
        return f"firstfault failed with {collector.detached.error} and detached"
    if collector.unsupported:
        return collector.unsupported
    if collector.unwatched:
        return collector.unwatched[0]
    if not collector.frameworks:
        other = next((name for name in _UNWATCHED_FRAMEWORKS if name in collector.libraries), None)
        return (
            f"{other} is not supported" if other else "the program did not import PyTorch or Paddle"
        )
    return None


def _watched(collector: Collector, silenced: int, rank_count: int, has_ended: bool) -> Watched:
    is_early = not (has_ended or collector.frameworks or collector.lost or collector.detached)
    problem = None if is_early else _framework_problem(collector)
    updates, model_calls = collector.work()
    names = ", ".join(f"{name} {version}" for name, version in collector.frameworks.items())
    return Watched(
        processes=collector.processes,
        ranks=rank_count,
        framework=None if collector.unsupported else names or None,
        updates=updates,
        model_calls=model_calls,
        silenced=silenced,
        gaps=tuple(dict.fromkeys(filter(None, [problem, *collector.unwatched, *collector.gaps]))),
    )


def _checks(collector: Collector, findings: Sequence[Finding], silencer: Silencer) -> list[Check]:
    problem = _framework_problem(collector)
    ran = collector.updates or collector.model_calls
    reasons = {
        Needs.PROCESS: None if collector.processes else _NOT_ATTACHED,
        Needs.FRAMEWORK: problem,
        Needs.MODEL: problem or (None if ran else "no model call or update was seen"),
        Needs.UPDATE: problem or (None if collector.updates else "no update was seen"),
    }
    failed = {finding.rule for finding in findings if finding.severity is not Severity.NOTE}

    def check(rule: Rule) -> Check:
        if rule.id in failed:
            return Check(rule.id, "failed")
        reason = reasons.get(rule.needs, problem)
        framework, excuse = collector.unchecked.get(rule.id, ("", None))
        if rule.id in silencer.ignored or rule.id in silencer.silenced.values():
            reason = "ignored"
        elif rule.id in collector.failed_checks:
            reason = f"the check failed with {collector.failed_checks[rule.id].error}"
        elif rule.id in collector.inconclusive:
            reason = "its experiment could not be run on the trace"
        elif rule.id not in collector.checked and {*collector.frameworks} == {framework}:
            reason = reason or excuse
        elif rule.needs in (Needs.AUDIT, Needs.RANKS) and rule.id not in collector.checked:
            reason = reason or rule.unseen
        return Check(rule.id, "skipped" if reason else "passed", reason)

    # Other commands' rules are not checked on a run; one is listed where it explained a failure.
    others = (Needs.DOCTOR, Needs.COMPARE, Needs.DIFF)
    return [check(r) for r in RULES.values() if r.needs not in others or r.id in failed]
