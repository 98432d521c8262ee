"""Run a replay in a fork where PyTorch allows it, and otherwise in place."""

from __future__ import annotations

import glob
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import torch

from firstfault.findings import Finding
from firstfault.frameworks.torch import private
from firstfault.watched import isolation

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

Result = TypeVar("Result")


def can_isolate(watcher: Watcher) -> bool:
    # Once autograd has started threads for a device, it refuses to run in a fork.
    accelerator = torch.accelerator.current_accelerator()
    has_device = accelerator is not None and torch.accelerator.device_count()
    is_in_place = has_device or watcher.like_cuda or watcher.deep or _has_device_threads()
    # Before a stop, compiled code may be run again, and compiling it writes files.
    is_in_place = is_in_place or (watcher.compiled and watcher.policy.choice == "stop")
    return isolation.can_fork() and not is_in_place


def _has_device_threads() -> bool:
    """Fake tensors, which compiling and sharding use, make it start them without any device."""
    for path in glob.glob("/proc/self/task/*/comm"):
        with suppress(OSError), open(path, "rb") as name:  # A thread that has just ended.
            if name.read().startswith(private.DEVICE_THREAD):
                return True
    return False


def isolated(watcher: Watcher, work: Callable[[], Result]) -> Result:
    """Without a fork, the Python of each taped call is run once at most, unless to repair it."""
    reruns = watcher.local.recorder.reruns
    if watcher.process.scratch or reruns.uses_traces:
        return work()

    def in_fork() -> Result:
        with reruns.during_diagnosis(is_rationed=False):
            return work()

    if can_isolate(watcher):
        watcher.local.recorder.tape.everything()  # A remedy that comes back names calls by id.
        with suppress(isolation.NoFork):
            return on_host(watcher, in_fork)
    with reruns.during_diagnosis(is_rationed=watcher.policy.choice != "repair"):
        return work()


def on_host(watcher: Watcher, work: Callable[[], Result]) -> Result:
    """In a fork, also where a replay cannot be: for a data set, which workers run in forks too."""

    def alone() -> Result:
        torch.set_num_threads(1)  # OpenMP's threads did not come along.
        return work()

    if watcher.process.scratch:
        return work()
    if not isolation.can_fork():
        raise isolation.NoFork("this system allows no fork")
    return isolation.in_fork(watcher.process, alone)


def told_how(watcher: Watcher, finding: Finding) -> Finding:
    """Call at the end of `isolated` work. Without a fork, a diagnosis has a price or a doubt."""
    reruns = watcher.local.recorder.reruns
    if watcher.process.scratch:
        return finding
    if reruns.borrowed_from not in (None, finding.step):
        how = f"This step's tensors were run through the operations of step {reruns.borrowed_from}."
        finding = replace(finding, cause=f"{finding.cause} {how}")
    return isolation.said_to_have_run_again(finding) if reruns.has_run_python else finding
