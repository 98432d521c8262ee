"""Make one report of those that the nodes of one job wrote."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity, catalogue
from firstfault.findings.finding import once_each
from firstfault.findings.ranks import named
from firstfault.findings.report import Check, Outcome, Report, Watched
from firstfault.launch.silencing import Silencer
from firstfault.observations.distributed import End, Job
from firstfault.rules.distributed import job as rules
from firstfault.storage.job_file import read_job

OTHER_NODES = ", on other nodes (`firstfault report DIR...` merges the folders)"

Stored = tuple[Path, Report]  # With the folder that it lies in.


def missing_ranks(job: Job) -> list[str]:
    absent = set(range(job.world_size)) - {rank.number for rank in job.ranks}
    return [named(absent) + OTHER_NODES] if absent else []


def by_job(stored: Sequence[Stored]) -> list[list[Stored]]:
    """The nodes of each job together, and any other report alone."""
    groups: dict[object, list[Stored]] = {}
    for place, (folder, report) in enumerate(stored):
        job = _about(report).get("job")
        nodes = groups.setdefault(job if isinstance(job, str) else place, [])
        if all(_about(other) != _about(report) for _, other in nodes):  # Given twice.
            nodes.append((folder, report))
    return list(groups.values())


def merged(nodes: Sequence[Stored]) -> Stored:
    if len(nodes) == 1:
        return nodes[0]
    parts = sorted(((_job_of(*node), *node) for node in nodes), key=lambda p: p[0].ranks[0].number)
    reports = [report for *_, report in parts]
    job = replace(
        parts[0][0],
        interrupted=any(part.interrupted for part, *_ in parts),
        ranks=[rank for part, *_ in parts for rank in part.ranks],
    )
    home, first = parts[0][1:]
    outcome = _outcome(job, parts)
    own = [
        replace(f, capsule=f.capsule and _from(home, folder / f.capsule))
        for _, folder, report in parts
        for f in report.findings
        if f.rule not in rules.RULES
    ]
    ignored = frozenset(c.rule for r in reports for c in r.checks if c.reason == "ignored")
    silencer, failed = Silencer(ignored), bool(outcome.status) and not outcome.stopped
    findings = rules.judge_job(job, once_each(own), failed=failed)
    findings = [f for f in findings if f.rule not in rules.RULES or not silencer.silences(f)]
    gaps = (gap for report in reports for gap in report.watched.gaps if OTHER_NODES not in gap)
    about = {**_about(first), "ranks": [rank.number for rank in job.ranks], "file": None}
    return home, replace(
        first,
        environment={**first.environment, "distributed": about},
        outcome=outcome,
        watched=Watched(
            **{
                name: sum(getattr(report.watched, name) for report in reports)
                for name in ("processes", "ranks", "updates", "model_calls", "silenced")
            },
            framework=first.watched.framework,
            gaps=(*dict.fromkeys(gaps), *missing_ranks(job)),
        ),
        checks=tuple(_checks(reports, job, findings)),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity is Severity.NOTE)),
        interventions=tuple(dict.fromkeys(i for report in reports for i in report.interventions)),
    )


def _about(report: Report) -> Mapping[str, Any]:
    about = report.environment.get("distributed")
    return about if isinstance(about, Mapping) else {}


def _job_of(folder: Path, report: Report) -> Job:
    name = _about(report).get("file")
    job = read_job(folder / Path(name).name) if isinstance(name, str) else None
    if job is None or not job.ranks or job.id != _about(report)["job"]:
        raise UsageError(f"{folder} lacks the file of its ranks, so it can only be shown alone")
    return job


def _from(home: Path, path: Path) -> str:
    return str(path.relative_to(home) if path.is_relative_to(home) else path.absolute())


def _outcome(job: Job, parts: Sequence[tuple[Job, Path, Report]]) -> Outcome:
    """That of the node on which the job went wrong."""

    def blame(part: tuple[Job, Path, Report]) -> tuple[bool, bool, bool]:
        outcome, ends = part[2].outcome, {rank.fate.end for rank in part[0].ranks}
        return (
            outcome.stopped,
            bool(ends & {End.DIED, End.RAISED, End.EXITED}),
            bool(outcome.status),
        )

    is_whole = len(job.ranks) == job.world_size
    complete = is_whole and all(report.outcome.complete for *_, report in parts)
    return replace(max(parts, key=blame)[2].outcome, complete=complete)


def _checks(reports: Sequence[Report], job: Job, findings: Sequence[Finding]) -> Iterable[Check]:
    failed = {finding.rule for finding in findings if finding.severity is not Severity.NOTE}
    checks: dict[str, Check] = {}
    for check in (check for report in reports for check in report.checks):
        if check.state == "failed" and check.rule not in failed:  # It only followed from a fault.
            check = Check(check.rule, "passed")
        known = checks.setdefault(check.rule, check)
        if known.state == "skipped" and check.state != "skipped":
            checks[check.rule] = check
    compared = rules.checked(job)
    for rule in rules.RULES:
        if rule in checks and checks[rule].reason != "ignored":
            unseen = None if rule in compared else catalogue.RULES[rule].unseen
            checks[rule] = Check(rule, "skipped" if unseen else "passed", unseen)
    return {**checks, **{rule: Check(rule, "failed") for rule in failed}}.values()
