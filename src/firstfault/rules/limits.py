"""A program that ran into /dev/shm's size, or the limit on open files or locked memory."""

from __future__ import annotations

from dataclasses import asdict

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.limits import Limits
from firstfault.observations.symptom import Symptom, Topic
from firstfault.rules.words import sentences, size

_ROOMY_BYTES = 2**30  # NCCL's manual asks for that much shared memory; Docker gives 64 MiB.
_ROOMY_FILES = 65_536  # A process that needs more than that is leaking them.
_ROOMY_LOCKED_BYTES = 2**36  # Some clusters set all of a node's memory, in place of no limit.
_GROWTH = 4  # Of /dev/shm, in the fix.
_LEAST_ADVISED_GIB = 8


def judge_limit(
    symptom: Symptom, limits: Limits, *, are_its_own: bool = True
) -> tuple[Finding | None, str]:
    """The finding, if this limit is low enough to be the cause; and what the limit is."""
    if symptom.topic is Topic.SHARED_MEMORY:
        title, state, fix = _shared_memory(limits)
    elif not are_its_own:
        return None, _of_another_process(symptom, limits)
    elif symptom.topic is Topic.OPEN_FILES:
        title, state, fix = _open_files(limits)
    else:
        title, state, fix = _locked_memory(limits)
    if title is None:
        return None, state
    finding = Finding(
        rule=symptom.rule,
        severity=Severity.ERROR,
        title=f"{symptom.title}, and {title}",
        cause=sentences(symptom.meaning, state),
        fix=Fix(fix),
        evidence=asdict(limits),
    )
    return finding, state


def enlarge_shared_memory(whole: int) -> str:
    gib = max(_LEAST_ADVISED_GIB, _GROWTH * whole // 2**30)
    return (
        "Enlarge /dev/shm, or use fewer workers. Start a Docker container with:\n"
        f"    --shm-size={gib}g\n"
        "In Kubernetes, mount an `emptyDir` with `medium: Memory` there. On a host, run "
        f"`mount -o remount,size={gib}G /dev/shm`."
    )


def _of_another_process(symptom: Symptom, limits: Limits) -> str:
    if symptom.topic is Topic.OPEN_FILES:
        option, value = "-n", None if limits.open_files is None else f"{limits.open_files:,}"
    else:
        option, value = "-l", None if limits.locked_bytes is None else size(limits.locked_bytes)
    return (
        f"The limit of the process that failed is not known. Where firstfault was started, "
        f"`ulimit {option}` is {value or 'unlimited'}."
    )


def _shared_memory(limits: Limits) -> tuple[str | None, str, str]:
    whole, free = limits.shared_bytes, limits.shared_free_bytes
    if whole is None or free is None:
        return None, "/dev/shm is absent here, or has no limit.", ""
    state = f"/dev/shm holds {size(whole)}, and the least that was seen free is {size(free)}."
    fix = enlarge_shared_memory(whole)
    if whole < _ROOMY_BYTES:
        return f"/dev/shm holds only {size(whole)}", state, fix
    return (f"/dev/shm had only {size(free)} free" if free < _ROOMY_BYTES else None), state, fix


def _open_files(limits: Limits) -> tuple[str | None, str, str]:
    soft, hard = limits.open_files, limits.most_open_files
    if soft is None or soft >= _ROOMY_FILES:
        allowed = "any number of" if soft is None else f"{soft:,}"
        return None, f"A process here may have {allowed} files open, so look for a leak.", ""
    raised = min(hard or _ROOMY_FILES, _ROOMY_FILES)
    fix = f"Raise the limit in the shell that starts the program:\n    ulimit -n {raised}\n"
    if raised <= soft:
        fix = (
            "That is the hard limit too. Raise it in /etc/security/limits.conf, or start a Docker "
            f"container with:\n    --ulimit nofile={_ROOMY_FILES}\n"
        )
    fix += "If it only fails later then, the program keeps files or a loader's batches: copy those."
    return f"the limit is {soft:,}", f"`ulimit -n` is {soft:,}.", fix


def _locked_memory(limits: Limits) -> tuple[str | None, str, str]:
    soft = limits.locked_bytes
    if soft is None or soft >= _ROOMY_LOCKED_BYTES:
        allowed = "any amount" if soft is None else size(soft)
        return None, f"A process here may lock {allowed} of memory.", ""
    fix = "Lift the limit in the shell that starts the program:\n    ulimit -l unlimited"
    if limits.most_locked_bytes is not None:
        fix = (
            f"The hard limit is {size(limits.most_locked_bytes)}. Set `memlock unlimited` in "
            "/etc/security/limits.conf, or start a Docker container with:\n    --ulimit memlock=-1"
        )
    return f"only {size(soft)} may be locked", f"`ulimit -l` allows {size(soft)}.", fix
