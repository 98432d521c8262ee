"""What the operating system says about this machine. Whatever it does not say is None."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def cpu_model() -> str | None:
    return _field(Path("/proc/cpuinfo"), r"^model name\s*: (.*)") or platform.processor() or None


def nvidia_driver() -> str | None:
    return _field(Path("/proc/driver/nvidia/version"), r"Kernel Module.*? (\d+\.[\d.]+)")


def memory_limit() -> int | None:
    """The machine's memory, or the control group's limit where that is lower."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _own_groups():
        for name in ("memory.max", "memory.limit_in_bytes"):
            if limit := _field(group / name, r"^(\d+)"):
                limits.append(int(limit))
    return min(limits, default=None)


def out_of_memory_kills() -> int | None:
    """How many processes the kernel has killed for memory: in our group, or else anywhere."""
    counters = [g / name for g in _own_groups() for name in ("memory.events", "memory.oom_control")]
    counts = (_field(path, r"^oom_kill (\d+)") for path in [*counters, Path("/proc/vmstat")])
    return next((int(count) for count in counts if count), None)


def _own_groups() -> list[Path]:
    """Our memory control group and those above it, innermost first."""
    membership = Path("/proc/self/cgroup")
    legacy = _field(membership, r"^\d+:memory:/(.*)")
    top = _CGROUPS if legacy is None else _CGROUPS / "memory"
    group = top / (legacy or _field(membership, r"^0::/(.*)") or "")
    return [path for path in (group, *group.parents) if path.is_relative_to(top)]


def _field(path: Path, pattern: str) -> str | None:
    try:
        found = re.search(pattern, path.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None
