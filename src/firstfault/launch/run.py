"""One run, from starting the program to the finished report."""

from __future__ import annotations

import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity
from firstfault.findings.finding import once_each
from firstfault.findings.report import Outcome, Report
from firstfault.launch import command as commands
from firstfault.launch import deaths, machine, reporting
from firstfault.launch.child import Child
from firstfault.launch.collector import Collector
from firstfault.launch.redaction import redact
from firstfault.launch.silencing import Silencer
from firstfault.rules.crash import judge_allocation, judge_death
from firstfault.watched import scene, sites
from firstfault.watched.settings import STOPPED_STATUS, Settings

_POLL_S = 0.25
_THREAD_GRACE_POLLS = 20


@dataclass(frozen=True, kw_only=True)
class Options:
    deep_from: int | None = None
    like_cuda: bool = False
    fail_on: Severity | None = None
    out: Path | None = None
    progress: bool = False
    checkpoint_dir: Path | None = None
    checkpoint_every: int | None = None
    keep: int | None = None
    on_fault: str = "stop"
    silencer: Silencer = field(default_factory=lambda: Silencer(frozenset()))


@dataclass(frozen=True)
class Result:
    report: Report
    fatal_signal: int | None


def run(
    command: Sequence[str],
    options: Options,
    on_finding: Callable[[Finding], None],
    on_message: Callable[[str], None],
) -> Result:
    silencer, shown = options.silencer, set()

    def is_heard(finding: Finding) -> bool:
        """No program is stopped without being told why."""
        return finding.id in collector.stopping or not silencer.silences(finding)

    def show(finding: Finding) -> None:
        shown.add(finding.id)
        if is_heard(finding):
            on_finding(Finding.from_json(redact(finding.to_json(), command)))

    sites.configure(os.getcwd())
    try:
        scratch = tempfile.TemporaryDirectory(prefix="firstfault-", ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"no temporary folder can be made ({error}); set TMPDIR") from None
    with scratch as folder:
        settings = Settings(
            events=folder,
            root=os.getcwd(),
            deep_from=options.deep_from,
            like_cuda=options.like_cuda,
            ignored=sorted(silencer.ignored),
            out=os.path.abspath(options.out) if options.out else None,
            progress=options.progress,
            checkpoint_dir=os.path.abspath(options.checkpoint_dir)
            if options.checkpoint_dir
            else None,
            checkpoint_every=options.checkpoint_every,
            keep=options.keep,
            on_fault=options.on_fault,
        )
        collector = Collector(Path(folder), show, on_message)
        ending = _supervise(command, settings, collector)
        scenes = [path.read_bytes() for path in sorted(Path(folder).glob(f"*{scene.SUFFIX}"))]
    dead, failed = list(deaths.deaths(collector, ending)), ending.returncode != 0
    deaths.settle_fates(collector, dead, ending)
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
        status=_status(ending.returncode, collector.stopped, findings, options.fail_on),
        signal=deaths.signal_name(fatal_signal) if fatal_signal else None,
        stopped=collector.stopped,
        complete=reporting.is_complete(collector),
        exception=reporting.last_exception(collector) if failed else None,
    )
    report = reporting.assemble(command, collector, outcome, findings, silencer, options.out)
    return Result(report, fatal_signal)


def _supervise(command: Sequence[str], settings: Settings, collector: Collector) -> deaths.Ending:
    kills_before = machine.out_of_memory_kills()
    child = Child(command, commands.environment(settings))
    finished = threading.Event()

    def follow() -> None:
        polls_since_stop = 0
        while not finished.wait(_POLL_S):
            collector.poll()
            # A stop ends only its own thread, and the others may wait for that one for ever.
            polls_since_stop += collector.stopped_in_thread
            if polls_since_stop == _THREAD_GRACE_POLLS:
                child.send(signal.SIGINT)

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    returncode = child.wait()
    finished.set()
    follower.join()
    collector.poll(final=True)
    return deaths.Ending(
        pid=child.pid,
        returncode=returncode,
        signals_received=tuple(child.signals),
        kernel_killed=None
        if kills_before is None
        else machine.out_of_memory_kills() != kills_before,
    )


def _native_causes(
    scenes: Sequence[bytes], collector: Collector, crashes: Sequence[Finding], *, failed: bool
) -> list[Finding]:
    is_explained = any(f.severity is Severity.ERROR for f in [*collector.findings, *crashes])
    try:
        from firstfault.launch.scenes import diagnose  # Only a run that failed pays for doctor.

        return diagnose(scenes, failed=failed, is_explained=is_explained)
    except Exception as error:  # The report must still be written.
        collector.gaps.append(f"native causes, as firstfault failed with {type(error).__name__}")
        collector.failed_checks["library"] = {"details": traceback.format_exc()}
        return []


def _status(
    returncode: int, stopped: bool, findings: Sequence[Finding], fail_on: Severity | None
) -> int:
    if stopped:
        return STOPPED_STATUS
    if returncode:
        return returncode if returncode > 0 else 128 - returncode
    failing = {Severity.ERROR, fail_on} if fail_on else set()
    return int(any(finding.severity in failing for finding in findings))
