"""One call of doctor, from its arguments to the finished report."""

from __future__ import annotations

import os
import platform
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from firstfault.doctor import examination as examinations
from firstfault.doctor import host, packages
from firstfault.doctor.examination import Examination
from firstfault.doctor.examiner import Examiner
from firstfault.doctor.packages import PythonEnvironment
from firstfault.doctor.probing import environment_of
from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity
from firstfault.findings.catalogue import RULES, Needs
from firstfault.findings.report import Check, Outcome, Report, Watched
from firstfault.launch import command as commands
from firstfault.launch import machine, output_folder
from firstfault.launch.environment import ALLOWED_VARIABLES, NATIVE_VARIABLES
from firstfault.launch.redaction import redact_command, redact_report
from firstfault.launch.silencing import Silencer
from firstfault.native.cpuid import this_cpu
from firstfault.rules import cpu_models
from firstfault.rules.cpu import hidden_features

CLEAN, FINDINGS, UNABLE = 0, 1, 2
_MOST_LISTED = 500


@dataclass(frozen=True)
class Checkup:
    report: Report
    examination: Examination


def examiner_here(limit_s: float, *, may_run: bool = True) -> Examiner:
    python = _active_environment(limit_s) if may_run else None
    return Examiner(cpu=this_cpu(), variables=dict(os.environ), python=python, limit_s=limit_s)


def check(
    paths: Sequence[str], command: Sequence[str], silencer: Silencer, limit_s: float
) -> Checkup:
    examiner = examiner_here(limit_s, may_run=not paths)
    program = internal_error = None
    with output_folder.scratch() as scratch:
        try:
            if command:
                examination, program = _of_command(command, examiner, scratch)
            elif paths:
                examination = examinations.of_paths(paths, examiner, scratch)
            else:
                examination = examinations.of_environment(examiner, scratch)
        except UsageError:
            raise
        except (Exception, KeyboardInterrupt) as error:  # The report must still be written.
            internal_error = traceback.format_exc()
            examiner.prober.results.clear()
            gap = f"anything, as firstfault was stopped by {type(error).__name__}"
            examination = Examination(python=examiner.python, gaps=[gap])
    findings = examinations.in_order(f for f in examination.findings if not silencer.silences(f))
    gaps = [*examination.gaps]
    gaps += [
        f"{probe.name}, whose test {'was killed' if probe.signal else f'took over {limit_s:g} s'}"
        for probe in examiner.unfinished
    ]
    gaps += [] if examiner.cpu else ["the CPU's features, which cannot be read here"]
    is_able = examination.files or examiner.prober.results or not (paths or command or gaps)
    if paths and not (is_able or gaps or findings):
        gaps.append("anything native, as no ELF library or program was found")
    has_alarms = any(finding.severity is not Severity.NOTE for finding in findings)
    report = Report(
        command="doctor",
        environment={
            **_describe(examination, examiner, paths, command),
            "program": program,
            "internal_error": internal_error,
        },
        outcome=Outcome(
            status=FINDINGS if has_alarms else CLEAN if is_able else UNABLE, complete=not gaps
        ),
        watched=Watched(silenced=len(silencer.silenced), gaps=tuple(gaps)),
        checks=_checks(examination, examiner, findings, silencer, is_traced=bool(command)),
        findings=tuple(findings),
    )
    return Checkup(redact_report(report, command), examination)


def _of_command(
    command: Sequence[str], examiner: Examiner, scratch: str
) -> tuple[Examination, dict[str, Any]]:
    from firstfault.doctor.hindsight import of_program
    from firstfault.launch.tracing import run_traced

    traced = run_traced(command, scratch)
    loaded = {
        request.path: {"file": request.path, "by": request.requester, "via": request.route.value}
        for image in traced.images
        for request in image.loaded
    }
    program = {
        "status": traced.returncode if traced.returncode >= 0 else 128 - traced.returncode,
        "signal": traced.signal,
        "loaded": list(loaded.values()),
    }
    return of_program(traced, examiner, scratch), program


def _active_environment(limit_s: float) -> PythonEnvironment:
    interpreter = commands.interpreter(None)
    prefix = os.path.dirname(os.path.dirname(interpreter))
    if interpreter == sys.executable or os.path.realpath(prefix) == os.path.realpath(sys.prefix):
        return packages.current_environment()
    other = environment_of(interpreter, limit_s) or packages.environment_at(prefix)
    return other or packages.current_environment()


def _checks(
    examination: Examination,
    examiner: Examiner,
    findings: Sequence[Finding],
    silencer: Silencer,
    is_traced: bool,
) -> tuple[Check, ...]:
    devices, cpu = examiner.devices, examiner.cpu
    has_gpu = examiner.has_gpu
    no_gpu = None if has_gpu else "no GPU was found" if devices else "devices were not examined"
    builds = devices.builds if devices else ()
    probed = len(examiner.prober.results) > len(examiner.unfinished)
    no_probe = None if probed else "no library was run"
    no_files = examiner.unsupported or (None if examination.files else "no native file was found")
    no_cpu = None if cpu else "the CPU's features cannot be read here"
    no_command = None if is_traced else "no command was run"
    no_packages = None if examiner.has_read_packages else "no environment's packages were read"
    reasons = {
        "library": no_files,
        "library/load-failure": None if is_traced else no_probe,
        "library/vendor-error": None if is_traced else no_probe,
        "package": no_packages,
        "package/import": no_packages or (None if is_traced else no_probe),
        "limit": no_command,
        "crash": no_command,
        "cpu": no_cpu or (no_probe and no_files),
        "cpu/hidden-feature": no_cpu
        or (None if cpu and cpu_models.design(cpu)[0] else "this CPU model is not known"),
        "cpu/probe": no_probe,
        "device": no_gpu or (None if builds else "no framework was found"),
        "device/hidden": no_gpu,
        "device/architecture": no_gpu
        or (None if any(b.architectures for b in builds) else "no build listed its architectures"),
    }
    failed = {finding.rule for finding in findings if finding.severity is not Severity.NOTE}

    def state(rule: str, family: str) -> Check:
        if rule in failed:
            return Check(rule, "failed")
        reason = "ignored" if rule in silencer.ignored else reasons.get(rule, reasons[family])
        return Check(rule, "skipped" if reason else "passed", reason)

    return tuple(state(r.id, r.family) for r in RULES.values() if r.needs is Needs.DOCTOR)


def _describe(
    examination: Examination,
    examiner: Examiner,
    paths: Sequence[str],
    command: Sequence[str],
) -> dict[str, Any]:
    python, cpu = examination.python, examiner.cpu
    driver = examiner.devices.driver if examiner.devices else None
    gpus = [
        {"type": "cuda", "name": gpu.name, "capability": "{}.{}".format(*gpu.capability)}
        for gpu in (driver.gpus if driver else ())
    ]
    name = cpu.brand if cpu and cpu.is_x86 else machine.cpu_model()
    variables = (*ALLOWED_VARIABLES, *NATIVE_VARIABLES)
    return {
        "command": redact_command(command) or None,
        "python": python and python.version,
        "executable": python and python.interpreter,
        "platform": f"{platform.system()}-{platform.release()}-{platform.machine()}",
        "system": {
            **_operating_system(),
            "glibc": ".".join(map(str, host.glibc_version() or ())) or None,
        },
        "cpu": cpu
        and {
            "name": name,
            "generation": cpu_models.design(cpu)[0],
            "virtual": cpu.is_virtual,
            "features": sorted(cpu.features),
            "hidden": hidden_features(cpu),
        },
        "devices": [{"type": "cpu", "name": name, "cores": os.cpu_count()}, *gpus],
        "runtime": {
            "nvidia_driver": machine.nvidia_driver(),
            "driver_cuda": "{}.{}".format(*driver.cuda) if driver and driver.cuda else None,
        },
        "variables": {name: os.environ[name] for name in variables if name in os.environ},
        "packages": python.packages if python else {},
        "conda_packages": python.conda_packages if python else {},
        "shared_libraries": {
            name: {"file": examination.labels(os.path.realpath(elf.path)), "build": elf.build_id}
            for name, elf in sorted(examination.libraries.items())[:_MOST_LISTED]
        },
        "probes": {probe.name: probe.state for probe in examiner.prober.results},
        "examined": {
            "paths": list(paths),
            "files": examination.files,
            "archives": examination.archives,
            "idle_plug_ins": dict(list(examination.idle.items())[:_MOST_LISTED]),
        },
    }


def _operating_system() -> dict[str, str | None]:
    release: dict[str, str] = {}
    with suppress(OSError):
        release = platform.freedesktop_os_release()
    return {
        "id": release.get("ID"),
        "version": release.get("VERSION_ID"),
        "codename": release.get("VERSION_CODENAME"),
        "machine": platform.machine(),
    }
