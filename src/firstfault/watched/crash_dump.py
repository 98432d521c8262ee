"""Leave the Python stack and the native state behind when a signal kills this process."""

from __future__ import annotations

import faulthandler
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from firstfault.native.signal_recorder import SignalRecorder
from firstfault.watched import channel

_FATAL = ("SIGSEGV", "SIGFPE", "SIGBUS", "SIGILL", "SIGABRT")
_ACTION_BYTES = 256  # More than a `struct sigaction` takes on any system.


class CrashDump:
    def __init__(self, *, has_reader: bool) -> None:
        """Without a launcher to read the files, this does nothing."""
        # Whoever switched faulthandler on before us expects its output where they sent it.
        self._owns_faulthandler = has_reader and not faulthandler.is_enabled()
        self._recorder = SignalRecorder.create() if has_reader else None
        self._descriptor: int | None = None
        self._stem = ""

    def install(self, stem: str) -> None:
        """Handlers run newest first: the fault's details, the Python stack, the native stack."""
        if self._recorder:
            self._recorder.install_backtrace()
        self.redirect(stem)
        if self._recorder:
            self._recorder.install_details()

    def uninstall(self) -> None:
        if self._recorder:
            self._recorder.remove_details()
        if self._owns_faulthandler:
            faulthandler.disable()
        if self._recorder:
            self._recorder.remove_backtrace()

    def redirect(self, stem: str) -> None:
        """Write to this process's own files, as a forked child must."""
        if self._recorder:
            self._recorder.write_to(stem + channel.NATIVE)
        if not self._owns_faulthandler:
            return
        with suppress(OSError):
            if stem != self._stem:
                # An inherited descriptor stays open: the program may have reused its number.
                self._descriptor = os.open(stem + channel.PYTHON_STACK, os.O_WRONLY | os.O_CREAT)
                self._stem = stem
            if self._descriptor is not None:
                faulthandler.enable(self._descriptor, all_threads=True)

    def allow_backtraces(self) -> None:
        if self._recorder:
            self._recorder.allow_backtraces()


def run_ours_first(around_setup: Callable[[Callable[[], None]], None]) -> None:
    """After a framework's import put its handlers over ours. Theirs still run afterwards."""
    if os.name != "posix":
        return
    import ctypes
    import signal

    sigaction = ctypes.CDLL(None).sigaction

    def actions() -> dict[int, Any]:
        found = {getattr(signal, n): ctypes.create_string_buffer(_ACTION_BYTES) for n in _FATAL}
        for number, action in found.items():
            sigaction(number, None, action)
        return found

    theirs = actions()
    around_setup(lambda: None)
    ours, pointer = actions(), ctypes.sizeof(ctypes.c_void_p)

    def put_theirs_back() -> None:
        for number, action in theirs.items():
            # Where the framework came first, ours was on top already, and must not call itself.
            if action.raw[:pointer] != ours[number].raw[:pointer]:
                sigaction(number, action, None)

    around_setup(put_theirs_back)
