"""Notice the top of the loop over epochs, where a resumed run begins.

A program may draw numbers between there and its loader, as when it samples the epoch's data. Only
the interpreter sees a loop come round, so between two epochs the frames with loops are traced.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from firstfault.watched import lines, sites


class LoopTop:
    def __init__(self, on_top: Callable[[object], None]) -> None:
        """Made as the loader runs out.

        `on_top` gets the place of each loop that comes round, if it is outside those before.
        """
        self._on_top = on_top
        self._frames: dict[int, tuple[int, int, int]] = {}  # By id: its depth, offset and line.
        self._highest = (sys.maxsize, 0)
        self._end = 0  # Of the outermost loop.
        if not lines.can_watch():
            return
        for frame in reversed(list(filter(sites.is_users, sites.frames_from(sys._getframe())))):
            if end := _end_of_loops(frame.f_code, frame.f_lasti):
                self._frames[id(frame)] = (len(self._frames), frame.f_lasti, frame.f_lineno)
                self._end = self._end or end
                lines.watch([frame], self._on_line)

    def stop(self) -> None:
        """A frame that left its loop while it was traced has kept a copy of its variables."""
        lines.stop(self._on_line)
        for frame in filter(sites.is_users, sites.frames_from(sys._getframe())):
            sites.variables_of(frame)

    def _on_line(self, frame: FrameType, event: str) -> None:
        depth, offset, line = self._frames.get(id(frame), (-1, -1, -1))
        has_come_round = event == "line" and frame.f_lasti < offset and frame.f_lineno != line
        if depth == 0 and (event == "return" or frame.f_lasti > self._end):
            lines.stop(self._on_line)
        elif has_come_round and (depth, frame.f_lasti) < self._highest:
            self._highest = (depth, frame.f_lasti)
            self._on_top((frame.f_code, *self._highest))


@functools.lru_cache  # A program has a few places where its loaders run out.
def _end_of_loops(code: CodeType, place: int) -> int:
    """The last jump back over this place; 0 if it is in no loop."""
    jumps = (
        step for step in dis.get_instructions(code) if step.opcode in dis.hasjrel + dis.hasjabs
    )
    return max((step.offset for step in jumps if step.argval <= place <= step.offset), default=0)
