"""Run a replay in a fork where PyTorch allows it, and otherwise in place."""

from __future__ import annotations

import glob
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import torch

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
    return isolation.can_fork() and not is_in_place


def _has_device_threads() -> bool:
    """Fake tensors, which compiling and sharding use, make it start them without any device."""
    for path in glob.glob("/proc/self/task/*/comm"):
        with suppress(OSError), open(path, "rb") as name:  # A thread that has just ended.
            if name.read().startswith(private.DEVICE_THREAD):
                return True
    return False


def isolated(
    watcher: Watcher, work: Callable[[], Result], time_limit_s: float = isolation.TIME_LIMIT_S
) -> Result:
    def alone() -> Result:
        torch.set_num_threads(1)  # OpenMP's threads did not come along.
        return work()

    return (
        isolation.in_fork(watcher.process, alone, time_limit_s) if can_isolate(watcher) else work()
    )
