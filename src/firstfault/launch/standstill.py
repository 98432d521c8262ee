"""A stop may end only one thread or child, and the rest then wait for that one for ever."""

from __future__ import annotations

import re

from firstfault.files import left_behind
from firstfault.launch.collector import Collector
from firstfault.watched.proc import stat_fields

_STILL_LOOKS = 20
_WAKINGS = re.compile(rb"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)


class Standstill:
    """Outside Linux, only updates and model calls show that the program is busy."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._looks = 0
        self._effort: object = None
        self._wakings: dict[int, list[bytes]] = {}

    def has_just_set_in(self) -> bool:
        pids = self._collector.running_pids()
        earlier, self._effort = self._effort, (self._collector.work_so_far, [*map(_cpu_time, pids)])
        if self._effort != earlier:
            self._looks = 0
        elif not sum(self._will_wake(pid, is_alone=len(pids) == 1) for pid in pids):
            self._looks += 1
            return self._looks == _STILL_LOOKS
        return False

    def _will_wake(self, pid: int, *, is_alone: bool) -> bool:
        """It sits out one sleep, or waits for another program. A loop of sleeps may be polling."""
        wakings = _WAKINGS.findall(left_behind(f"/proc/{pid}/status"))
        has_slept_on, self._wakings[pid] = self._wakings.get(pid) == wakings, wakings
        wait = left_behind(f"/proc/{pid}/wchan")
        return (b"nanosleep" in wait and has_slept_on) or (wait == b"do_wait" and is_alone)


def _cpu_time(pid: int) -> int:
    """In tenths of a second, so that a thread which only keeps time does not count."""
    return sum(map(int, stat_fields(pid)[11:13])) // 10
