"""Notice the top of the loop over epochs, where a resumed run begins.

A program may draw numbers between there and its loader, as when it samples the epoch's data. Only
the interpreter sees a loop come round, so between two epochs the frames with loops are traced.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from firstfault.watched import sites

# As a trace function, this gives None for every call, and runs no Python that could be compiled.
_TRACES_NO_CALL: Any = getattr


class LoopTop:
    def __init__(self, on_top: Callable[[object], None]) -> None:
        """Made as the loader runs out. A debugger or a coverage tool that is tracing goes first.

        `on_top` gets the place of each loop that comes round, if it is outside those before.
        """
        self._on_top = on_top
        self._frames: dict[int, tuple[int, int, int]] = {}  # By id: its depth, offset and line.
        self._highest = (sys.maxsize, 0)
        self._end = 0  # Of the outermost loop.
        if sys.gettrace() is not None:
            return
        for frame in reversed(list(filter(sites.is_users, sites.frames_from(sys._getframe())))):
            if end := _end_of_loops(frame.f_code, frame.f_lasti):
                self._frames[id(frame)] = (len(self._frames), frame.f_lasti, frame.f_lineno)
                self._end, frame.f_trace = self._end or end, self._on_event
        if self._frames:
            _spare_forks()
            sys.settrace(_TRACES_NO_CALL)

    def stop(self) -> None:
        """Not from within `on_top`. Tracing left a copy of each frame's variables, which goes."""
        self._leave()
        for frame in filter(sites.is_users, sites.frames_from(sys._getframe())):
            sites.variables_of(frame)

    def _leave(self) -> None:
        if self._frames and _stop_tracing():
            for frame in sites.frames_from(sys._getframe()):
                if id(frame) in self._frames:
                    frame.f_trace = None
        self._frames = {}

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        depth, offset, line = self._frames.get(id(frame), (-1, -1, -1))
        has_come_round = event == "line" and frame.f_lasti < offset and frame.f_lineno != line
        if depth == 0 and (event == "return" or frame.f_lasti > self._end):
            self._leave()
        elif has_come_round and (depth, frame.f_lasti) < self._highest:
            self._highest = (depth, frame.f_lasti)
            try:
                self._on_top((frame.f_code, *self._highest))
            finally:
                frame.f_locals  # noqa: B018  Python writes this copy back, so it must be whole.


@functools.lru_cache  # A program has a few places where its loaders run out.
def _end_of_loops(code: CodeType, place: int) -> int:
    """The last jump back over this place; 0 if it is in no loop."""
    jumps = (
        step for step in dis.get_instructions(code) if step.opcode in dis.hasjrel + dis.hasjabs
    )
    return max((step.offset for step in jumps if step.argval <= place <= step.offset), default=0)


def _stop_tracing() -> bool:
    if is_ours := sys.gettrace() is _TRACES_NO_CALL:
        sys.settrace(None)
    return is_ours


@functools.cache
def _spare_forks() -> None:
    os.register_at_fork(after_in_child=_stop_tracing)
