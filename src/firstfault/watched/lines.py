"""Hear of each line that the user's running frames go on to."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from firstfault.watched import sites

Listener = Callable[[FrameType, str], None]  # Gets the events of `sys.settrace`.

# As a trace function, this gives None for every call, and runs no Python that could be compiled.
_TRACES_NO_CALL: Any = getattr
_listeners: list[Listener] = []
_awaited: list[CodeType] = []


def can_watch() -> bool:
    """A debugger or a coverage tool that is tracing goes first."""
    return sys.gettrace() in (None, _TRACES_NO_CALL, _on_call)


def watch(frames: Iterable[FrameType], listener: Listener) -> None:
    """Every listener hears of the frames of all."""
    for frame in frames:
        frame.f_trace = _tell
    if listener not in _listeners:
        _listeners.append(listener)
    _spare_forks()
    sys.settrace(_TRACES_NO_CALL)


def step_into(functions: list[CodeType]) -> None:
    """Watch these too, if the running line calls them."""
    _awaited[:] = functions
    if _listeners and can_watch():
        sys.settrace(_on_call if functions else _TRACES_NO_CALL)


def stop(listener: Listener) -> None:
    if listener not in _listeners:
        return
    _listeners.remove(listener)
    step_into([])
    if not _listeners and can_watch():
        sys.settrace(None)
        for frame in sites.frames_from(sys._getframe()):
            if frame.f_trace is _tell:
                frame.f_trace, frame.f_trace_opcodes = None, False
                sites.variables_of(frame)  # Tracing left a copy of its variables, which goes.


def _on_call(frame: FrameType, event: str, _: Any) -> Any:
    return _tell if frame.f_code in _awaited else None


def _tell(frame: FrameType, event: str, _: Any) -> None:
    if not _listeners and can_watch():  # Another thread has stopped the last.
        sys.settrace(None)
    try:
        for listener in list(_listeners):
            listener(frame, event)
    finally:
        frame.f_locals  # noqa: B018  Python writes this copy back, so it must be whole.


def _stop_all() -> None:
    for listener in list(_listeners):
        stop(listener)


@functools.cache
def _spare_forks() -> None:
    os.register_at_fork(after_in_child=_stop_all)
