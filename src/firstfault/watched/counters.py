"""A few counters in a mapped file. Updating them costs no system call, and they outlive SIGKILL."""

from __future__ import annotations

import mmap
from typing import NamedTuple

from firstfault.watched import proc

STEP, UPDATES, MODEL_CALLS, SITE, SAMPLE_COUNT, LOST_EVENTS = range(6)
_SAMPLES_AT = 8  # Past the cells above.
_SAMPLE_FIELDS = 4  # Step, model calls, host bytes and device bytes.
_MOST_SAMPLES = 64  # Enough to show a trend, and all fits into one page of memory.
_CELLS = _SAMPLES_AT + _SAMPLE_FIELDS * _MOST_SAMPLES


class SharedCounters:
    def __init__(self, path: str) -> None:
        self.cells = mapped_cells(path, _CELLS)
        self._ticks = 0
        self._stride = 1

    def note_lost_event(self) -> None:
        self.cells[LOST_EVENTS] += 1

    def unshare(self) -> None:
        """From now on, count in a copy."""
        self.cells = memoryview(bytearray(self.cells)).cast("q")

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
        values = (cells[STEP], cells[MODEL_CALLS], proc.resident_bytes(), device_bytes)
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
    raw = proc.read(path)
    return memoryview(raw).cast("q") if len(raw) == 8 * count else None
