"""One run, from the program's start to the finished report."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from firstfault.files import left_behind
from firstfault.findings import Finding, Severity
from firstfault.findings.finding import once_each
from firstfault.findings.report import Outcome, Report
from firstfault.launch import deaths, reporting
from firstfault.launch.child import Child, Ending
from firstfault.launch.collector import Collector
from firstfault.launch.redaction import redact
from firstfault.launch.silencing import Silencer
from firstfault.native.crash_files import signal_name
from firstfault.rules.crash import judge_allocation, judge_death
from firstfault.watched import scene, sites
from firstfault.watched.settings import STOPPED_STATUS, Settings

_POLL_S = 0.25
_IDLE_POLLS = 20


def follow(
    child: Child,
    settings: Settings,
    silencer: Silencer,
    fail_on: str | None,
    *,
    on_finding: Callable[[Finding], None],
    on_message: Callable[[str], None],
) -> Report:
    command, events, shown = child.command, Path(settings.events), set()

    def is_heard(finding: Finding) -> bool:
        """No program is stopped without being told why."""
        return finding.id in collector.stopping or not silencer.silences(finding)

    def show(finding: Finding) -> None:
        shown.add(finding.id)
        if is_heard(finding):
            on_finding(Finding.from_json(redact(finding.to_json(), command)))

    sites.configure(settings.root)
    collector = Collector(events, show, on_message)
    ending = _supervise(child, collector)
    scenes = [left_behind(path) for path in sorted(events.glob(f"*{scene.SUFFIX}"))]
    dead, failed = list(deaths.deaths(collector, ending)), ending.returncode != 0
    if collector.ranks:
        from firstfault.launch.fates import settle_fates

        settle_fates(collector, dead, ending)
    crashes = [
        *map(judge_death, dead),
        *map(judge_allocation, deaths.failed_allocations(collector)),
    ]
    if scenes:
        crashes += _native_causes(scenes, collector, crashes, failed=failed)
    found = reporting.with_jobs(
        collector, once_each([*collector.findings, *crashes]), failed=failed
    )
    for finding in found:
        if finding.id not in shown:
            show(finding)
    findings = list(filter(is_heard, found))
    fatal_signal = -ending.returncode if ending.returncode < 0 and not collector.stopped else None
    outcome = Outcome(
        status=_status(ending.returncode, collector.stopped, findings, fail_on),
        signal=signal_name(fatal_signal) if fatal_signal else None,
        stopped=collector.stopped,
        complete=reporting.is_complete(collector),
        exception=reporting.last_exception(collector) if failed else None,
    )
    out = Path(settings.out) if settings.out else None
    return reporting.assemble(command, collector, outcome, findings, silencer, out)


def _supervise(child: Child, collector: Collector) -> Ending:
    finished = threading.Event()

    def poll() -> None:
        idle_polls, work = 0, -1
        while not finished.wait(_POLL_S):
            try:
                collector.poll()
            except Exception as error:  # Later events must still be read.
                collector.note_failure("some of what the program did", "launcher", error)
            # A stop may end only one thread or child, and the rest wait for that one for ever.
            if not collector.stop_went_uncaught:
                continue
            earlier, work = work, collector.work_so_far
            idle_polls = idle_polls + 1 if work == earlier else 0
            if idle_polls == _IDLE_POLLS:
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
    scenes: Sequence[bytes], collector: Collector, crashes: Sequence[Finding], *, failed: bool
) -> list[Finding]:
    is_explained = any(f.severity is Severity.ERROR for f in [*collector.findings, *crashes])
    try:
        from firstfault.launch.scenes import diagnose  # Only a run that failed pays for doctor.

        return diagnose(scenes, failed=failed, is_explained=is_explained)
    except Exception as error:  # The report must still be written.
        collector.note_failure("native causes", "library", error)
        return []


def _status(
    returncode: int, stopped: bool, findings: Sequence[Finding], fail_on: str | None
) -> int:
    if stopped:
        return STOPPED_STATUS
    if returncode:
        return returncode if returncode > 0 else 128 - returncode
    failing = {Severity.ERROR, Severity(fail_on)} if fail_on else set()
    return int(any(finding.severity in failing for finding in findings))
