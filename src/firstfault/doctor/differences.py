"""What differs between two reports, with the likeliest cause of a failure first."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from firstfault.findings import Finding, Severity
from firstfault.findings.report import Report
from firstfault.observations.reproduction import Difference

_NUMERICAL = re.compile(
    r"torch|paddle|onnx|tensorflow|jax|numpy|scipy|mkl|blas|nvidia|cuda|cudnn|nccl|triton|openmp"
)
_DECISIVE_FEATURES = ("AES-NI", "SSE4.2", "AVX", "AVX2", "FMA")
# How often a difference of this kind breaks a native stack, lowest first.
_NAMED, _HIDDEN, _MACHINE, _LOADER, _NUMERICS, _RUNTIME, _SYSTEM, _PACKAGE, _DETAIL, _EFFECT = (
    range(10)
)

Ranked = tuple[int, Difference]


def differences(first: Report, second: Report) -> list[Difference]:
    one_sided = [
        finding
        for ours, theirs in ((first, second), (second, first))
        for finding in _alarms(ours)
        if all((finding.rule, finding.op) != (other.rule, other.op) for other in _alarms(theirs))
    ]
    a, b = first.environment, second.environment
    ranked = [_tied(pair, one_sided) for pair in (*_features(a, b), *_facts(a, b))]
    found = [difference for _, difference in sorted(ranked, key=lambda pair: pair[0])]
    for finding in one_sided:
        sides = (finding.title, None) if finding in first.findings else (None, finding.title)
        found.append(Difference(f"finding {finding.rule}", *sides))
    return found


def _alarms(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity is not Severity.NOTE]


def _tied(pair: Ranked, findings: list[Finding]) -> Ranked:
    """A difference that one side's finding names comes before all others."""
    rank, difference = pair
    name = re.escape(difference.what.rpartition(" ")[2])
    if rank == _EFFECT or " " not in difference.what:
        return pair
    for finding in findings:
        words = [finding.title, finding.module or "", json.dumps(finding.evidence.get("route"))]
        if re.search(rf"(?<![\w-]){name}(?![\w-])", " ".join(words), re.IGNORECASE):
            why = f"named by the finding {finding.rule}"
            return _NAMED, Difference(difference.what, difference.first, difference.second, why)
    return pair


def _features(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Ranked]:
    ours, theirs = (set(_texts(_table(side, "cpu").get("features"))) for side in (a, b))
    hidden = {name for side in (a, b) for name in _texts(_table(side, "cpu").get("hidden"))}
    if not (ours and theirs):
        return
    for name in sorted((ours ^ theirs) & {*_DECISIVE_FEATURES, *hidden, "AVX-512F"}):
        rank = _HIDDEN if name in hidden else _RUNTIME if name == "AVX-512F" else _MACHINE
        why = "that CPU model should have it" if name in hidden else None
        sides = ("present" if name in side else None for side in (ours, theirs))
        yield rank, Difference(f"CPU feature {name}", next(sides), next(sides), why)
    lesser = (ours ^ theirs) - {*_DECISIVE_FEATURES, *hidden, "AVX-512F"}
    if lesser:
        first, second = (" ".join(sorted(lesser & side)) or None for side in (ours, theirs))
        yield _DETAIL, Difference("other CPU features", first, second)


def _facts(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Ranked]:
    ours, theirs = _singles(a), _singles(b)
    for what, (rank, first) in ours.items():
        second = theirs[what][1]
        if first != second and (what in ("GPU", "NVIDIA driver") or (first and second)):
            yield rank, Difference(what, first, second)
    tables = [("variable", "variables"), ("library", "shared_libraries"), ("probe", "probes")]
    tables += [("package", "packages"), ("conda package", "conda_packages")]
    if "packages" not in a or "packages" not in b:  # A report of `run` lists fewer.
        tables = [("variable", "variables"), ("package", "libraries")]
    for kind, key in tables:
        first_table, second_table = (_table(s, key if key in s else "packages") for s in (a, b))
        for name in sorted({*first_table, *second_table}):
            one, other = first_table.get(name), second_table.get(name)
            is_comparable = key != "libraries" or (one and other)
            if is_comparable and _identity(one) != _identity(other):
                yield (
                    _rank(kind, name, one, other),
                    Difference(f"{kind} {name}", _text(one), _text(other)),
                )


def _singles(facts: Mapping[str, Any]) -> dict[str, tuple[int, str | None]]:
    system, runtime = _table(facts, "system"), _table(facts, "runtime")
    listed = facts.get("devices")
    devices = [d for d in listed if isinstance(d, Mapping)] if isinstance(listed, list) else []

    def names(of_cpus: bool) -> str | None:
        chosen = (d.get("name") for d in devices if (d.get("type") == "cpu") == of_cpus)
        return ", ".join(map(str, filter(None, chosen))) or None

    release = " ".join(str(system[key]) for key in ("id", "version") if system.get(key))
    command, git = _texts(facts.get("command")), _table(facts, "git")
    is_run = "libraries" in facts and "packages" not in facts
    commit = f"{str(git.get('commit'))[:10]}{' with changes' * bool(git.get('dirty'))}"
    return {
        "arguments": (_RUNTIME, (shlex.join(command[1:]) or "(none)") if is_run else None),
        "commit": (_RUNTIME, commit if git else None),
        "architecture": (_MACHINE, _text(system.get("machine"))),
        "GPU": (_MACHINE, names(False)),
        "NVIDIA driver": (_LOADER, _text(runtime.get("nvidia_driver"))),
        "driver's CUDA": (_LOADER, _text(runtime.get("driver_cuda"))),
        "system glibc": (_RUNTIME, _text(system.get("glibc"))),
        "Python": (_RUNTIME, _text(facts.get("python"))),
        "OS": (_SYSTEM, release or None),
        "CPU": (_SYSTEM, names(True)),
        "kernel": (_DETAIL, _text(facts.get("platform")) if system else None),
    }


def _rank(kind: str, name: str, one: Any, other: Any) -> int:
    if kind == "probe":
        return _EFFECT
    if kind == "variable":
        return _LOADER if name.startswith(("LD_", "CUDA_VISIBLE")) else _RUNTIME
    if _NUMERICAL.search(name.lower()):
        return _NUMERICS
    if kind == "library":
        return _SYSTEM if one and other else _DETAIL
    return _PACKAGE if one and other else _DETAIL


def _identity(value: Any) -> Any:
    """One build at two paths is no difference."""
    if isinstance(value, Mapping):
        return value.get("build") or str(value.get("file")).rpartition("/")[2]
    return value


def _text(value: Any) -> str | None:
    if isinstance(value, Mapping):
        build = value.get("build")
        return f"{value.get('file')}{f' (build {str(build)[:8]})' if build else ''}"
    return None if value is None else str(value) or "(empty)"


def _texts(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else []


def _table(facts: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = facts.get(key)
    return value if isinstance(value, Mapping) else {}
