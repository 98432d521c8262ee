"""A process that died, and what is known of the cause."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from firstfault.findings import Finding, Fix, Severity
from firstfault.findings.report import MemorySample
from firstfault.observations.crash import Death, FailedAllocation, NativeFault
from firstfault.rules import limits, words
from firstfault.rules.words import size

_NAMES = {
    "SIGSEGV": "segmentation fault",
    "SIGBUS": "bus error",
    "SIGFPE": "arithmetic exception",
    "SIGILL": "illegal instruction",
    "SIGABRT": "abort",
}
_INTEGER_DIVISION = 1  # FPE_INTDIV
_NULL_PAGE = 65536
_LEAST_GROWTH_BYTES = 32 * 2**20
_FEWEST_SAMPLES = 4
_COLUMNS = 6
_SHARE_OF_GAIN = 3  # A holder with less than a third of it is not the cause.
OUT_OF_MEMORY = "crash/out-of-memory"
_KEPT = (
    "Look for something kept from step to step, such as a loss stored with its graph (store "
    "`loss.item()`), or evaluation without `torch.no_grad()`."
)


def judge_death(death: Death) -> Finding:
    if death.foreseen:
        return replace(death.foreseen, ranks=None if death.rank is None else (death.rank,))
    who = "a loader worker" if death.worker else "the process"
    if death.rank is not None and not death.worker:
        who = f"rank {death.rank}"
    native = death.native
    library = native and (native.calling_library or native.library)
    if death.signal == "SIGKILL":
        rule, title, cause, fix = _killed(death, who)
    else:
        rule, title = "crash/signal", f"{who} died of {death.signal} ({_NAMES[death.signal]})"
        if native and native.instruction:
            library = native.library  # The instruction's own, not its caller.
        title += f" in {library}" if library else ""
        cause, fix = _signal(death, native)
    if death.location and not death.exact:
        cause += " The line shown is the last one that was seen to call the framework."
    finding = Finding(
        rule=rule,
        severity=Severity.NOTE if death.survived else Severity.ERROR,
        title=title,
        cause=words.sentences(cause, death.library_line and f"Python was at {death.library_line}."),
        step=death.step,
        ranks=None if death.rank is None else (death.rank,),
        location=death.location,
        label="running when the signal came" if death.exact else "last seen here",
        related=words.related(death.location, words.called_from(death.callers)),
        fix=Fix(fix),
        aftermath="The command went on, and ended with status 0." if death.survived else None,
        evidence={
            "signal": death.signal,
            "worker": death.worker,
            "library": library,
            "address": hex(native.address) if native and native.address is not None else None,
            **(
                {"instruction": asdict(native.instruction)} if native and native.instruction else {}
            ),
            **(_memory_table(death.memory, on_device=False) if death.signal == "SIGKILL" else {}),
        },
    )
    return _blaming(finding, death.held, death.memory) if rule == OUT_OF_MEMORY else finding


def with_crashes(findings: Sequence[Finding], crashes: Sequence[Finding]) -> list[Finding]:
    """Growth that turned out to be a leak, or ended in a crash, is told once, as the last."""
    told = {crash.location for crash in crashes if crash.evidence.get("holder")}
    proved = told | {finding.location for finding in findings if finding.rule == "memory/leak"}
    ended = {"memory/leak": told, "memory/growth": proved}
    others = (f for f in findings if f.location not in ended.get(f.rule, ()))
    return [*others, *crashes]


def _blaming(crash: Finding, growth: Finding | None, samples: Sequence[MemorySample]) -> Finding:
    """With the holder that the process had found, if that is most of what its memory gained."""
    if growth is None or growth.location is None or not samples:
        return crash
    used = [sample.host_bytes + sample.device_bytes for sample in samples]
    if _SHARE_OF_GAIN * growth.evidence["held_bytes"] < max(used) - used[len(used) // 8]:
        return crash
    found = "Before that" if growth.step is None else f"At step {growth.step}"
    others = [(crash.location, crash.label or ""), *((r.location, r.role) for r in growth.related)]
    own = ("holder", "held_bytes", "why", "parts")
    return replace(
        crash,
        title=f"{crash.title}: {growth.title.partition(': ')[2]}",
        cause=f"{crash.cause}\n{found}: {growth.cause}",
        location=growth.location,
        label=growth.label,
        related=words.related(growth.location, others),
        fix=growth.fix,
        evidence={**crash.evidence, **{key: growth.evidence.get(key) for key in own}},
    )


def judge_allocation(failure: FailedAllocation) -> Finding:
    where = "device" if failure.on_device else "host"
    course, growing = _course(failure.memory, failure.on_device)
    request, limit = failure.requested_bytes, None if failure.on_device else failure.memory_limit
    allowed = f"The machine allows {size(limit)}." if limit else None
    if not failure.on_device and (own_limit := failure.address_space_limit):
        allowed = f"The process's address space is limited to {size(own_limit)} (`ulimit -v`)."
    fix = "Use a smaller batch or shorter sequences here."
    if request and limit and request > limit:
        fix = (
            "This one tensor is larger than all memory. Check its shape for an accidental "
            "broadcast, or compute it in chunks."
        )
    elif growing:
        fix = _KEPT
    finding = Finding(
        rule=OUT_OF_MEMORY,
        severity=Severity.ERROR,
        title=f"out of {where} memory" + (f" while allocating {size(request)}" if request else ""),
        cause=words.sentences(
            f"An allocation{f' of {size(request)}' if request else ''} failed.",
            allowed,
            course,
        ),
        step=failure.step,
        ranks=None if failure.rank is None else (failure.rank,),
        location=failure.location,
        label="the allocation fails here",
        related=words.related(failure.location, words.called_from(failure.callers)),
        fix=Fix(fix),
        evidence={
            "requested_bytes": request,
            "growing": growing,
            **_memory_table(failure.memory, failure.on_device),
        },
    )
    own = failure.held
    if own is None or own.rule != OUT_OF_MEMORY:
        return _blaming(finding, own, failure.memory)
    is_unexplained = growing and own.evidence.get("reason") in (None, "step")
    return replace(
        own,
        ranks=finding.ranks,
        step=finding.step,
        cause=words.sentences(own.cause, allowed, course if is_unexplained else None),
        evidence={"growing": growing, **own.evidence},
    )


def _killed(death: Death, who: str) -> tuple[str, str, str, str]:
    course, growing = _course(death.memory, on_device=False)
    limit = f"The machine allows {size(death.memory_limit)}." if death.memory_limit else None
    if death.kernel_killed:
        return (
            OUT_OF_MEMORY,
            f"{who} was killed (SIGKILL), and the kernel counted an out-of-memory kill",
            words.sentences(
                "The kernel's out-of-memory killer acted during this run.", course, limit
            ),
            _KEPT if growing else "Use a smaller batch or fewer workers, or ask for more memory.",
        )
    if death.asked_to_end:
        sender = (
            f"It had been sent {death.asked_to_end} before, as a scheduler does at a time limit."
        )
    elif death.kernel_killed is False:
        sender = (
            "The kernel counted no out-of-memory kill, so a process sent it: a scheduler, a "
            "memory watchdog or a person."
        )
    else:
        sender = "Its sender is not known, and the kernel's out-of-memory count could not be read."
    fix = (
        _KEPT
        if growing
        else "See the log of the scheduler or container for the limit that was reached."
    )
    return (
        "crash/killed",
        f"{who} was killed (SIGKILL)",
        words.sentences(sender, course, limit),
        fix,
    )


def _signal(death: Death, native: NativeFault | None) -> tuple[str, str]:
    signal = death.signal
    if native and native.sender is not None and native.sender != death.pid:
        return (
            f"Process {native.sender} sent the signal; this program did not fault.",
            "Find out what sent it, such as a watchdog.",
        )
    if signal == "SIGABRT" and death.rank is not None and death.in_main_thread is False:
        return (
            "A thread other than the main one called abort(). NCCL's watchdog does so when a "
            "collective times out or a CUDA call fails. The message, if any, is on stderr.",
            "Start from that message.",
        )
    if signal == "SIGABRT":
        return (
            "Something called abort(), as a failed assertion, an uncaught C++ exception or a "
            "corrupted heap does. "
            "Its message, if any, is the last one on stderr.",
            "Start from that message, and from the arguments of the call at this line.",
        )
    if native and native.sender is not None:
        return (
            "The process sent this signal to itself; no instruction faulted.",
            "Look at what this line calls.",
        )
    if signal == "SIGILL" and native and native.instruction:
        from firstfault.rules.cpu import illegal_instruction

        return illegal_instruction(native.instruction, native.library, native.cpu)
    if signal == "SIGILL":
        return (
            "The CPU met an instruction that it does not have; which one was not recorded.",
            "If the library was built for a newer CPU (AVX2, AVX-512), install a build for this "
            "one.",
        )
    if signal == "SIGFPE":
        if native is None:
            return (
                "Native code met an arithmetic trap; its kind was not recorded.",
                "Check this call for an empty tensor or a zero argument.",
            )
        if native.code != _INTEGER_DIVISION:
            return (
                "Floating-point traps are switched on in this process, and an operation "
                "overflowed, divided by zero or made a NaN.",
                "Find the library that calls `feenableexcept`, or check this line's values.",
            )
        return (
            "Native code divided an integer by zero, or the most negative integer by -1.",
            "Check this call for an empty tensor, or a size, stride or divisor of 0.",
        )
    path = native.region.path if native and native.region else ""
    if signal == "SIGBUS" and path.startswith("/dev/shm"):
        whole = death.limits and death.limits.shared_bytes
        return (
            "A page of shared memory in /dev/shm could not be backed."
            + (f" /dev/shm holds {size(whole)}." if whole else ""),
            limits.enlarge_shared_memory(whole or 0),
        )
    return _bad_access(signal, native)


def _bad_access(signal: str, native: NativeFault | None) -> tuple[str, str]:
    region = native.region if native else None
    file = os.path.basename(region.path) if region and region.path.startswith("/") else None
    if signal == "SIGBUS":
        mapped = f"the memory-mapped file {file}" if file else "memory"
        return (
            f"A page of {mapped} could not be read or written.",
            "See whether a file is truncated or rewritten while mapped, or its disk is full. To "
            "replace one, write a new file and rename it, or load a copy.",
        )
    if native is None or native.address is None:
        return (
            "Native code touched memory that it does not own.",
            "Check the tensors and buffers that this line passes to native code.",
        )
    access = {True: "wrote to", False: "read", None: "touched"}[native.writing]
    if region and native.writing and region.permissions.startswith("r-"):
        what = f"the read-only memory map of {file}" if file else "read-only memory"
        return (
            f"Native code wrote to {what}.",
            "A tensor made with `from_numpy` or `frombuffer` shares its source's memory. Copy it "
            "before any in-place operation (`array.copy()`, `tensor.clone()`), or map the file "
            'with `mmap_mode="c"`.',
        )
    if native.address < _NULL_PAGE:
        return (
            f"Native code {access} address {native.address:#x}, a null pointer.",
            "Check this call for an object that is empty, closed or not yet initialised.",
        )
    if native.near_stack_pointer:
        return (
            "Native code ran off the end of the stack.",
            "Look for very deep recursion or a very deep graph, or raise `ulimit -s`.",
        )
    state = "which is not mapped" if region is None else f"which is mapped {region.permissions[:3]}"
    return (
        f"Native code {access} address {native.address:#x}, {state}.",
        "Check that the buffers behind this line's tensors were not freed or unmapped, and that "
        "its indices are in range.",
    )


def _series(samples: Sequence[MemorySample], on_device: bool) -> tuple[str, list[tuple[int, int]]]:
    by_step = len({sample.step for sample in samples}) >= _FEWEST_SAMPLES
    points = [
        (s.step if by_step else s.model_calls, s.device_bytes if on_device else s.host_bytes)
        for s in samples
    ]
    return "step" if by_step else "model call", [point for point in points if point[1]]


def _course(samples: Sequence[MemorySample], on_device: bool) -> tuple[str, bool | None]:
    """Whether memory kept growing. The first samples are warm-up, and the last is the failure."""
    unit, points = _series(samples, on_device)
    steady = points[len(points) // 4 : -1]
    if len(steady) < _FEWEST_SAMPLES - 1 or steady[-1][0] <= steady[0][0]:
        last = f" It last used {size(points[-1][1])}." if points else ""
        return f"The run was too short to tell whether memory had been growing.{last}", None
    (start, low), (_, middle), (end, high) = steady[0], steady[len(steady) // 2], steady[-1]
    span = f"{size(low)} at {unit} {start} to {size(high)} at {unit} {end}"
    if high - low >= max(_LEAST_GROWTH_BYTES, low // 20) and low < middle < high:
        return (
            f"Memory had been growing, from {span}: about {size((high - low) / (end - start))} "
            f"per {unit}.",
            True,
        )
    return f"Memory had not been growing: from {span}.", False


def _memory_table(samples: Sequence[MemorySample], on_device: bool) -> dict[str, Any]:
    unit, points = _series(samples, on_device)
    shown = [points[n] for n in words.spaced(len(points), _COLUMNS)]
    table = [[unit, *(str(at) for at, _ in shown)], ["memory", *(size(used) for _, used in shown)]]
    return {"table_title": "history", "table": table} if len(points) >= _FEWEST_SAMPLES else {}
