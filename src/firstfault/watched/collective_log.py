"""The latest collectives of one rank, in a mapped file: a stuck or aborted rank sends nothing."""

from __future__ import annotations

from typing import NamedTuple

from firstfault.watched.counters import mapped_cells, read_cells

SUFFIX = ".collectives"
_KEPT = 128  # A cap on the file's size. Ranks that wait for each other are a few entries apart.


class Entry(NamedTuple):
    call: int  # The number under which its name, group and line were announced.
    position: int
    elements: int
    step: int
    time_s: int  # Since the epoch.


_WIDTH = len(Entry._fields)
_CELLS = 1 + _KEPT * _WIDTH  # The first counts the entries.


class CollectiveLog:
    def __init__(self, stem: str) -> None:
        self._cells = mapped_cells(stem + SUFFIX, _CELLS)

    def add(self, entry: Entry) -> None:
        cells = self._cells
        for place, value in enumerate(entry, 1 + cells[0] % _KEPT * _WIDTH):
            cells[place] = value
        cells[0] += 1

    def clear(self) -> None:
        self._cells[0] = 0


def read_log(stem: str) -> list[Entry]:
    """Oldest first. The oldest of a full log is left out, as it may be half overwritten."""
    cells = read_cells(stem + SUFFIX, _CELLS)
    if cells is None:
        return []
    starts = (1 + n % _KEPT * _WIDTH for n in range(max(0, cells[0] - _KEPT + 1), cells[0]))
    return [Entry(*cells[start : start + _WIDTH]) for start in starts]
