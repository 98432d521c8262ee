"""Fatal-signal handlers that a framework has put over ours while it was imported."""

from __future__ import annotations

import os
import signal
from typing import Any

from firstfault.watched.process import Process

_FATAL = ("SIGSEGV", "SIGFPE", "SIGBUS", "SIGILL", "SIGABRT")
_ACTION_BYTES = 256  # More than a `struct sigaction` takes on any system.


def run_ours_first(process: Process) -> None:
    """Theirs still run afterwards, and print what they would have printed."""
    if os.name != "posix":
        return
    import ctypes

    sigaction = ctypes.CDLL(None).sigaction

    def actions() -> dict[int, Any]:
        found = {
            int(getattr(signal, n)): ctypes.create_string_buffer(_ACTION_BYTES) for n in _FATAL
        }
        for number, action in found.items():
            sigaction(number, None, action)
        return found

    theirs = actions()
    process.around_signal_setup(lambda: None)
    ours, pointer = actions(), ctypes.sizeof(ctypes.c_void_p)

    def put_theirs_back() -> None:
        for number, action in theirs.items():
            # Where the framework came first, ours was on top already, and must not call itself.
            if action.raw[:pointer] != ours[number].raw[:pointer]:
                sigaction(number, action, None)

    process.around_signal_setup(put_theirs_back)
