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
from typing import Any

from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity
from firstfault.findings.catalogue import RULES, Needs, Rule
from firstfault.findings.report import Check, Outcome, Report, Watched
from firstfault.launch import command as commands
from firstfault.launch import deaths, environment, machine
from firstfault.launch.child import Child
from firstfault.launch.collector import Collector
from firstfault.launch.redaction import redact
from firstfault.launch.silencing import Silencer
from firstfault.rules.crash import judge_allocation, judge_death
from firstfault.watch import scene, sites
from firstfault.watch.settings import STOPPED_STATUS, Settings

_POLL_S = 0.25
_THREAD_GRACE_POLLS = 20
_UNWATCHED_FRAMEWORKS = ("paddle", "tensorflow", "jax")
_NOT_ATTACHED = "no Python 3.10 or later was started without -I, -E or -S"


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
    silencer = options.silencer

    def is_heard(finding: Finding) -> bool:
        """No program is stopped without being told why."""
        return finding.id in collector.stopping or not silencer.silences(finding)

    def show(finding: Finding) -> None:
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
    crashes = [
        *map(judge_death, deaths.deaths(collector, ending)),
        *map(judge_allocation, deaths.failed_allocations(collector)),
    ]
    if scenes:
        crashes += _native_causes(scenes, collector, crashes, failed=ending.returncode != 0)
    crashes = list({finding.id: finding for finding in crashes}.values())
    for finding in crashes:
        show(finding)
    findings = sorted(
        filter(is_heard, [*collector.findings, *crashes]),
        key=lambda finding: finding.severity is Severity.NOTE,
    )
    fatal_signal = -ending.returncode if ending.returncode < 0 and not collector.stopped else None
    report = Report(
        command="run",
        environment=environment.describe(command, collector),
        outcome=Outcome(
            status=_status(ending.returncode, collector.stopped, findings, options.fail_on),
            signal=deaths.signal_name(fatal_signal) if fatal_signal else None,
            stopped=collector.stopped,
            complete=bool(collector.processes)
            and not (collector.detached or collector.unsupported),
            exception=_last_exception(collector) if ending.returncode else None,
        ),
        watched=_watched(collector, len(silencer.silenced)),
        checks=tuple(_checks(collector, findings, silencer)),
        findings=tuple(findings),
        interventions=tuple(collector.interventions),
    )
    data = report.to_json()
    data["environment"]["internal_error"] = (
        collector.detached or next(iter(collector.failed_checks.values()), {})
    ).get("details")
    return Result(Report.from_json(redact(data, command)), fatal_signal)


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


def _last_exception(collector: Collector) -> dict[str, Any] | None:
    """Without its message, which can hold anything."""
    record = next((r for r in reversed(collector.records) if r.exception), None)
    if record is None or record.exception is None:
        return None
    return {
        "type": record.exception["type"],
        "step": record.exception["step"] if record.pulse.site else None,
        "location": next(iter(record.exception["locations"]), None),
    }


def _framework_problem(collector: Collector) -> str | None:
    if not collector.processes:
        return _NOT_ATTACHED
    if collector.detached:
        return f"firstfault failed with {collector.detached['error']} and detached"
    if collector.unsupported:
        return collector.unsupported
    if not collector.frameworks:
        other = next((name for name in _UNWATCHED_FRAMEWORKS if name in collector.libraries), None)
        return f"{other} is not supported" if other else "the program did not import PyTorch"
    return None


def _watched(collector: Collector, silenced: int) -> Watched:
    problem = _framework_problem(collector)
    names = ", ".join(f"{name} {version}" for name, version in collector.frameworks.items())
    return Watched(
        processes=collector.processes,
        framework=None if collector.unsupported else names or None,
        updates=collector.updates,
        model_calls=collector.model_calls,
        silenced=silenced,
        gaps=(*([problem] if problem else []), *collector.gaps),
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
        if rule.id in silencer.ignored or rule.id in silencer.silenced.values():
            reason = "ignored"
        elif rule.id in collector.failed_checks:
            reason = f"the check failed with {collector.failed_checks[rule.id]['error']}"
        elif rule.needs is Needs.AUDIT and rule.id not in collector.checked:
            reason = reason or rule.unseen
        return Check(rule.id, "skipped" if reason else "passed", reason)

    # Other commands' rules are not checked on a run; one is listed where it explained a failure.
    others = (Needs.DOCTOR, Needs.COMPARE)
    return [check(r) for r in RULES.values() if r.needs not in others or r.id in failed]
