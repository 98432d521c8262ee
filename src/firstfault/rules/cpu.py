"""Features that a CPU lacks, and libraries that fail on it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.cpu import (
    AES,
    ARS5_NOT_SUPPORTED,
    Ars5Failure,
    Cpu,
    Instruction,
    Probe,
)
from firstfault.rules import cpu_models, words
from firstfault.rules.words import with_and

_CONSTANTS = {"MKL Philox": "VSL_BRNG_PHILOX4X32X10", "MKL MT19937": "VSL_BRNG_MT19937"}
_PASS_THROUGH = "pass the host's CPU through (`-cpu host` in QEMU)"
_LONGEST_QUOTE = 240


def hidden_features(cpu: Cpu) -> list[str]:
    return sorted(cpu_models.design(cpu)[1] - cpu.features)


def judge_model(cpu: Cpu, explained: Sequence[str] = ()) -> Finding | None:
    """A note: it is a fault only once something needs the feature."""
    hidden = [feature for feature in hidden_features(cpu) if feature not in explained]
    is_generic = cpu_models.is_generic(cpu) and "AVX" not in cpu.features and not explained
    if not hidden and not is_generic:
        return None
    absent = hidden or [name for name in (AES, "AVX", "AVX2") if name not in cpu.features]
    return Finding(
        rule="cpu/hidden-feature",
        severity=Severity.NOTE,
        title=f"this CPU does not report {with_and(absent)}",
        cause=f"{whereabouts(absent, cpu)} Nothing that was examined failed for want of it.",
        fix=Fix(_remedy(absent, cpu) or ""),
        evidence={"absent": absent},
    )


def judge_ars5(failure: Ars5Failure) -> Finding:
    probe, alternative, cpu = failure.probe, failure.alternative, failure.cpu
    code = f"{ARS5_NOT_SUPPORTED} (VSL_RNG_ERROR_ARS5_NOT_SUPPORTED)"
    if probe and probe.state != "passed":
        result = f"returned {code}" if probe.state == "refused" else f"died of {probe.signal}"
        seen = f"A test draw from ARS5 with {failure.library} {result}."
    elif failure.reported:
        seen = f"MKL returned {code}."
    else:
        seen = (
            f"{failure.library} holds MKL's generators, and was not run; ARS5 will return {code}."
        )
    fix = Fix(words.sentences(_remedy([AES], cpu), "Or draw from MKL's Philox generator."))
    if alternative:
        name = alternative.name.removeprefix("MKL ")
        fix = Fix(
            f"Until AES-NI is there, open the stream with {name} (`{_CONSTANTS[alternative.name]}`)"
            " in place of `VSL_BRNG_ARS5`. Its test draws on this CPU were sound.",
            verified=True,
        )
    return Finding(
        rule="cpu/missing-feature",
        severity=Severity.ERROR if failure.reported else Severity.WARNING,
        title="MKL's ARS5 generator needs AES-NI, which this CPU does not report",
        cause=words.sentences(
            seen,
            "ARS5 needs AES-NI, and CPUID does not list it.",
            whereabouts([AES], cpu),
            _remedy([AES], cpu) if alternative else None,
        ),
        op="ARS5",
        module="MKL",
        fix=fix,
        reproduced=probe.state != "passed" if probe else None,
        evidence={"absent": [AES], "library": failure.library, "code": ARS5_NOT_SUPPORTED},
    )


def is_ars5_failure(probe: Probe, cpu: Cpu | None) -> bool:
    """Newer releases of MKL do not ask the CPU first."""
    is_refused = probe.status == ARS5_NOT_SUPPORTED or probe.signal == "SIGILL"
    return probe.name == "MKL ARS5" and is_refused and cpu is not None and AES not in cpu.features


def judge_probe(probe: Probe, cpu: Cpu | None) -> Finding | None:
    if probe.state in ("passed", "timed out", "raised") or probe.signal == "SIGKILL":
        return None  # Time and memory may simply be short; an exception is the loader's matter.
    rule, instruction = "cpu/probe", probe.instruction
    library = os.path.basename(probe.library) if probe.library else None
    fix = f"Reinstall {probe.name.split()[0]}; if that does not help, try another release of it."
    if probe.state == "wrong":
        title, cause = "computes a wrong answer", f"In a test on this machine, {probe.detail}."
    elif probe.state == "refused":
        title, cause = f"returns status {probe.status}", "A test call with sound arguments failed."
    elif instruction:
        cause, fix = illegal_instruction(instruction, library, cpu, probe.name.split()[0])
        title = "dies of SIGILL"
        if instruction.absent:
            rule = "cpu/missing-feature"
            title = f"needs {with_and(instruction.absent)}, which this CPU does not report"
        cause = f"A test of {probe.name} died of SIGILL. {cause}"
    else:
        title = f"dies of {probe.signal}" if probe.signal else "ends the process"
        ending = f"died of {probe.signal}" if probe.signal else f"exited with status {probe.status}"
        last = probe.detail.rpartition("\n")[2][:_LONGEST_QUOTE]
        cause = words.sentences(
            f"A child process that loaded it and did one small sum {ending}"
            + (f" in {library}." if library and probe.signal else "."),
            last and f"Its last words: {last}",
        )
    return Finding(
        rule=rule,
        severity=Severity.ERROR,
        title=f"{probe.name} {title}",
        cause=cause,
        module=probe.name.split()[0],
        fix=Fix(fix),
        reproduced=True,
        evidence={
            "library": probe.library,
            "absent": list(instruction.absent or ()) if instruction else [],
            "instruction": asdict(instruction) if instruction else None,
        },
    )


def illegal_instruction(
    instruction: Instruction, library: str | None, cpu: Cpu | None, package: str | None = None
) -> tuple[str, str]:
    """The cause and the fix."""
    place = library or "code that was generated at run time"
    ran = f"The instruction `{instruction.text}` in {place}"
    rebuild = f"Install a build of {package or library or 'that code'} for this CPU."
    if instruction.is_trap:
        return (
            f"{ran} is one that a CPU does not have, whatever its model. Code stops itself that "
            "way at a failed check or at a place that should be unreachable.",
            "Start from the last message on stderr, and from the arguments of the call.",
        )
    if instruction.absent and cpu:
        needs = f"{ran} needs {with_and(instruction.absent)}, which CPUID does not list."
        remedy = _remedy(instruction.absent, cpu)
        return words.sentences(needs, whereabouts(instruction.absent, cpu)), remedy or rebuild
    if instruction.absent is None:
        needs = f"{ran} needs {with_and(instruction.extensions) or 'no extension'}"
        return f"{needs}. This CPU's features were not recorded.", rebuild
    return (
        f"{ran} needs nothing that this CPU lacks, and was still refused.",
        "Look for a jump into data, or for a feature that the process must ask the kernel for.",
    )


def whereabouts(absent: Sequence[str], cpu: Cpu) -> str:
    """Whether the features were never there, or have been hidden."""
    generation, expected = cpu_models.design(cpu)
    it = "it" if len(absent) == 1 else "them"
    if cpu.not_enabled.issuperset(absent):
        return f"The CPU has {it}, but the kernel or the hypervisor has not enabled {it}."
    if cpu_models.is_generic(cpu):
        return f"`{cpu.brand}` is a hypervisor's generic CPU, which hides what the real one has."
    if expected.issuperset(absent):
        is_named = generation and generation in cpu.brand
        return (
            f"This CPU model, {cpu.brand}{'' if is_named else f' ({generation})'}, has "
            f"{with_and(absent)}, so most likely the firmware or a hypervisor has switched "
            f"{it} off."
        )
    virtual = " This is a virtual machine, whose hypervisor may hide features."
    return f"The CPU is {cpu.brand or 'of an unknown model'}.{virtual if cpu.is_virtual else ''}"


def _remedy(absent: Sequence[str], cpu: Cpu) -> str | None:
    if cpu_models.is_generic(cpu):
        return f"Have the hypervisor {_PASS_THROUGH}."
    if cpu.not_enabled.issuperset(absent):
        return "Look for `noxsave` or `clearcpuid` in the kernel's options, or for a CPU mask."
    if cpu_models.design(cpu)[1].issuperset(absent):
        return (
            f"Look for {with_and(absent)} in the firmware's settings (BIOS or UEFI); in a virtual "
            f"machine, have the hypervisor {_PASS_THROUGH}."
        )
    return None
