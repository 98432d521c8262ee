"""Notice a process of the program that trains where we do not see it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from firstfault.files import left_behind
from firstfault.launch.child import Ending
from firstfault.launch.collector import Collector
from firstfault.watched.proc import resident_bytes, stat_fields

_LIBRARIES = {b"/libtorch_python.so": "PyTorch", b"/libpaddle.so": "Paddle"}
# PyTorch starts these itself, with a PYTHONPATH of its own. They compile, and do not train.
_HELPERS = (b"/torch/_inductor/", b"cdll.LoadLibrary(")
_ONLY_FORKED = 0x40  # PF_FORKNOEXEC: it has our hooks if its parent had.
_OUTLIVED = "the rest of a training that was still going when the command ended"
_KILLED = "the rest of a training whose process was killed by SIGKILL"


class _Stat(NamedTuple):
    parent: int
    flags: int
    stack: int  # Its address, which changes at each exec and is 0 after the end.


class Unwatched:
    """A watched Python has a file of the run mapped before it loads any framework. Linux only."""

    def __init__(self, program: int, events: Path) -> None:
        self._folder = os.fsencode(f"/{events.name}/")
        self._known: set[int] = {program}
        self._family: dict[int, int | None] = {program: None}  # With the stack that was judged.

    def suspects(self) -> dict[int, str]:
        """The framework of each new process that has one, and no file of ours."""
        self._find_family()
        found = {}
        for pid, judged in self._family.items():
            stat = _stat(pid)
            if not stat or stat.flags & _ONLY_FORKED or stat.stack == judged or not _is_python(pid):
                continue
            maps = left_behind(f"/proc/{pid}/maps")
            framework = next((name for file, name in _LIBRARIES.items() if file in maps), None)
            command = left_behind(f"/proc/{pid}/cmdline")
            if self._folder in maps or any(helper in command for helper in _HELPERS):
                self._family[pid] = stat.stack
            elif framework and (now := _stat(pid)) and now.stack == stat.stack:  # Read whole.
                self._family[pid], found[pid] = stat.stack, framework
        return found

    def confirm(self, suspects: dict[int, str], collector: Collector) -> None:
        for pid, framework in suspects.items():
            gap = (
                f"a Python that loaded {framework} without firstfault (it had -I, -E or -S, "
                "or lost the PYTHONPATH or FIRSTFAULT_RUN of the run)"
            )
            # As a watched Python shuts down, it unmaps our file.
            if not collector.has_ended(pid) and gap not in collector.unwatched:
                collector.unwatched.append(gap)

    def conclude(self, collector: Collector, ending: Ending) -> None:
        """As after `python train.py &`. A command that failed passes no gate anyway."""
        if ending.returncode:
            return
        training = [r.pid for r in collector.records if r.has_worked and not (r.ended or r.worker)]
        if any(map(resident_bytes, training)):
            collector.unwatched.append(_OUTLIVED)
        if collector.lost_children.intersection(training):
            collector.unwatched.append(_KILLED)

    def _find_family(self) -> None:
        pids: set[int] = set()
        with suppress(OSError):
            pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()}
        parents = {pid: stat.parent for pid in pids - self._known if (stat := _stat(pid))}
        self._known = pids
        self._family = {pid: judged for pid, judged in self._family.items() if pid in pids}
        while born := [pid for pid, parent in parents.items() if parent in self._family]:
            for pid in born:
                self._family[pid] = None
                del parents[pid]


def _stat(pid: int) -> _Stat | None:
    fields = stat_fields(pid)
    return _Stat(int(fields[1]), int(fields[6]), int(fields[25])) if len(fields) > 25 else None


def _is_python(pid: int) -> bool:
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False
