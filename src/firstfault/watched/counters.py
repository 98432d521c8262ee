"""A few counters in a mapped file. Updating them costs no system call, and they outlive SIGKILL."""

from __future__ import annotations

import mmap
import os
import sys
from typing import NamedTuple

STEP, UPDATES, MODEL_CALLS, SITE, SAMPLE_COUNT, LOST_EVENTS = range(6)
_SAMPLES_AT = 8
_SAMPLE_FIELDS = 4
_MOST_SAMPLES = 64
_CELLS = _SAMPLES_AT + _SAMPLE_FIELDS * _MOST_SAMPLES


class SharedCounters:
    def __init__(self, path: str) -> None:
        self.cells = mapped_cells(path, _CELLS)
        self._ticks = 0
        self._stride = 1

    @property
    def updates(self) -> int:
        return self.cells[UPDATES]

    def note_lost_event(self) -> None:
        self.cells[LOST_EVENTS] += 1

    def sample_is_due(self) -> bool:
        self._ticks += 1
        return self._ticks % self._stride == 0

    def sample_memory(self, device_bytes: int = 0) -> None:
        """Keep samples that span the whole run: when full, drop every other one."""
        cells = self.cells
        if cells[SAMPLE_COUNT] == _MOST_SAMPLES:
            for kept in range(_MOST_SAMPLES // 2):
                cells[_sample_slice(kept)] = cells[_sample_slice(2 * kept)]
            cells[SAMPLE_COUNT] = _MOST_SAMPLES // 2
            self._stride *= 2
        values = (cells[STEP], cells[MODEL_CALLS], resident_bytes(), device_bytes)
        for offset, value in enumerate(values, _sample_slice(cells[SAMPLE_COUNT]).start):
            cells[offset] = value
        cells[SAMPLE_COUNT] += 1


class Reading(NamedTuple):
    step: int = 0
    updates: int = 0
    model_calls: int = 0
    site: int = 0
    samples: tuple[tuple[int, ...], ...] = ()
    lost_events: int = 0


def read_counters(path: str) -> Reading:
    cells = read_cells(path, _CELLS)
    if cells is None:
        return Reading()
    samples = tuple(tuple(cells[_sample_slice(n)]) for n in range(cells[SAMPLE_COUNT]))
    return Reading(
        cells[STEP], cells[UPDATES], cells[MODEL_CALLS], cells[SITE], samples, cells[LOST_EVENTS]
    )


def resident_bytes(pid: int | None = None) -> int:
    """Memory in use now; without /proc, this process's peak; failing that, 0."""
    try:
        with open(f"/proc/{pid or 'self'}/statm", "rb") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        if pid is not None or os.name != "posix":
            return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def available_bytes() -> int:
    """Memory that could be used without swapping; 0 where that is not known."""
    try:
        with open("/proc/meminfo", "rb") as file:
            return int(file.read().partition(b"MemAvailable:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return 0


def address_space_limit() -> int | None:
    """What `ulimit -v` or the program itself has set."""
    if os.name != "posix":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _sample_slice(number: int) -> slice:
    start = _SAMPLES_AT + number * _SAMPLE_FIELDS
    return slice(start, start + _SAMPLE_FIELDS)


def mapped_cells(path: str, count: int) -> memoryview:
    zeros = bytes(8 * count)
    try:
        with open(path, "w+b") as file:
            file.write(zeros)  # Real blocks: on a full disk, a sparse page means SIGBUS.
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), len(zeros))).cast("q")
    except OSError:
        return memoryview(bytearray(zeros)).cast("q")


def read_cells(path: str, count: int) -> memoryview | None:
    try:
        with open(path, "rb") as file:
            raw = file.read()
    except OSError:
        return None
    return memoryview(raw).cast("q") if len(raw) == 8 * count else None
