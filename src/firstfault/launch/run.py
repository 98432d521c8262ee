"""One run, from the program's start to the finished report."""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from firstfault.findings import Finding, Severity
from firstfault.findings.finding import once_each
from firstfault.findings.report import RUNNING, Outcome, Report
from firstfault.launch import deaths, environment, leftovers, reporting
from firstfault.launch.capsules import Capsules
from firstfault.launch.child import Child, Ending
from firstfault.launch.collector import Collector
from firstfault.launch.live_page import LivePage
from firstfault.launch.notifying import Notifier
from firstfault.launch.own_names import with_own_names
from firstfault.launch.redaction import redact, redact_finding
from firstfault.launch.silencing import Silencer
from firstfault.launch.standstill import Standstill
from firstfault.launch.unfinished import Unfinished
from firstfault.launch.unwatched import Unwatched
from firstfault.native.crash_files import signal_name
from firstfault.rules.crash import judge_allocation, judge_death, with_crashes
from firstfault.watched import sites
from firstfault.watched.settings import STOPPED_STATUS, Settings

_POLL_S = 0.25


def follow(
    child: Child,
    settings: Settings,
    silencer: Silencer,
    fail_on: str | None,
    unfinished: Unfinished,
    page: LivePage,
    notifier: Notifier | None,
    *,
    on_finding: Callable[[Finding], None],
    on_message: Callable[[str], None],
) -> Report:
    command, events, out = child.command, Path(settings.events), unfinished.folder
    capsules, unwatched = Capsules(out), Unwatched(child.pid, events)
    paged_stage = (0, 0)
    git_state = functools.cache(functools.partial(environment.git_state, command))
    shown: dict[str, Finding] = {}
    unsaid: list[Finding | str] = []

    def is_heard(finding: Finding) -> bool:
        """No program is stopped without being told why."""
        return finding.id in collector.stopping or not silencer.silences(finding)

    def show(finding: Finding) -> None:
        shown[finding.id] = finding
        if is_heard(finding):
            unsaid.append(capsules.kept(redact_finding(finding, command)))

    def report_of(outcome: Outcome, findings: Sequence[Finding]) -> Report:
        report = reporting.assemble(command, collector, outcome, findings, silencer, out)
        findings, facts = tuple(map(capsules.kept, report.findings)), dict(report.environment)
        return replace(report, findings=findings, environment={**facts, "git": git_state()})

    def report_so_far() -> Report:
        findings = {**shown, **{finding.id: finding for finding in collector.findings}}
        outcome = Outcome(status=None, state=RUNNING, stopped=collector.stopped)
        return report_of(outcome, list(filter(is_heard, findings.values())))

    def say() -> None:
        while unsaid:
            news = unsaid.pop(0)
            on_message(redact(news, command)) if isinstance(news, str) else on_finding(news)
            if notifier and isinstance(news, Finding):
                notifier.add(news)
        if notifier:
            notifier.tend()

    def renew_page() -> None:
        nonlocal paged_stage
        stage = len(collector.frameworks), len(shown)
        has_news, paged_stage = stage != paged_stage, stage
        with _apart_from_the_run(collector):
            page.update(report_so_far, has_news=has_news)

    def store_and_say() -> None:
        """In this order, so that what was shown outlives a kill."""
        has_news = any(isinstance(news, Finding) for news in unsaid)
        stage = (len(collector.frameworks), len(collector.unwatched), bool(collector.detached))
        try:
            unfinished.update(report_so_far, stage, has_news=has_news)
        except Exception as error:
            collector.note_failure("the run as it went on", "report so far", error)
        say()

    def poll() -> None:
        suspects = unwatched.suspects()  # First, so that the last events of each are then read.
        collector.poll()
        unwatched.confirm(suspects, collector)
        for crash in map(judge_allocation, deaths.failed_allocations(collector.short_of_memory())):
            if crash.id not in shown:
                show(crash)
        store_and_say()
        if collector.drafts:
            for finding in collector.findings:  # An amendment may bring the first capsule.
                if finding.capsule in collector.drafts and is_heard(finding):
                    capsules.kept(redact_finding(finding, command))
            capsules.drop_drafts(collector.drafts)
            collector.drafts.clear()
        renew_page()

    sites.configure(settings.root)
    collector = Collector(events, show, unsaid.append)
    ending = _supervise(child, collector, poll)
    unwatched.conclude(collector, ending)
    if unsaid:
        store_and_say()
    dead, failed = list(deaths.deaths(collector, ending)), ending.returncode != 0
    if collector.ranks:
        from firstfault.launch.fates import settle_fates

        settle_fates(collector, dead, ending)
    crashes = [
        *map(judge_death, dead),
        *map(judge_allocation, deaths.failed_allocations(collector.records)),
    ]
    if collector.snapshots:
        crashes += _native_causes(collector.snapshots, collector, crashes, failed=failed)
    found = reporting.with_jobs(
        collector, once_each(with_crashes(collector.findings, crashes)), failed=failed
    )
    found += reporting.unexplained(collector, found) if failed else []
    found = [finding if finding.id in shown else with_own_names(finding) for finding in found]
    for finding in found:
        if finding.id not in shown:
            show(finding)
    say()
    report = _gated(report_of(_outcome(collector, ending), list(filter(is_heard, found))), fail_on)
    with _apart_from_the_run(collector):
        page.write(report)
    capsules.drop_drafts()
    leftovers.delete_abandoned_scratch()
    return report


@contextmanager
def _apart_from_the_run(collector: Collector) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        collector.note_failure("the page of the run", "page", error)


def _supervise(child: Child, collector: Collector, look: Callable[[], None]) -> Ending:
    finished = threading.Event()

    def poll() -> None:
        standstill = Standstill(collector)
        while not finished.wait(_POLL_S):
            try:
                look()
            except Exception as error:  # Later events must still be read.
                collector.note_failure("some of what the program did", "launcher", error)
            if collector.stop_went_uncaught and standstill.has_just_set_in():
                is_ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN  # As in `job &`.
                child.send(signal.SIGTERM if is_ignored else signal.SIGINT)

    follower = threading.Thread(target=poll, daemon=True)
    follower.start()
    ending = child.wait()
    finished.set()
    follower.join()
    collector.poll(final=True)
    return ending


def _native_causes(
    snapshots: Sequence[bytes], collector: Collector, crashes: Sequence[Finding], *, failed: bool
) -> list[Finding]:
    is_explained = any(f.severity is Severity.ERROR for f in [*collector.findings, *crashes])
    try:
        from firstfault.launch.failure_snapshots import diagnose

        return diagnose(snapshots, failed=failed, is_explained=is_explained)
    except Exception as error:  # The report must still be written.
        collector.note_failure("native causes", "library", error)
        return []


def _outcome(collector: Collector, ending: Ending) -> Outcome:
    code, stopped = ending.returncode, collector.stopped
    exception_of = reporting.last_exception if code else reporting.outlived_exception
    return Outcome(
        status=STOPPED_STATUS if stopped else code if code >= 0 else 128 - code,
        signal=signal_name(-code) if code < 0 and not stopped else None,
        asked_to_end=next(iter(ending.signals_received), None),
        stopped=stopped,
        complete=reporting.is_complete(collector),
        exception=None if stopped and not code else exception_of(collector),
    )


def _gated(report: Report, fail_on: str | None) -> Report:
    if report.outcome.status or not fail_on:
        return report
    failing = {Severity.ERROR, Severity(fail_on)}
    if report.was_watched and not any(f.severity in failing for f in report.findings):
        return report
    return replace(report, outcome=replace(report.outcome, status=1, failed_gate=True))
