"""Say what long work is doing: on one line in a terminal, and now and then in a log."""

from __future__ import annotations

import shutil
import threading
from contextlib import suppress
from typing import TextIO

from firstfault.render.terminal import printable

_TERMINAL_S, _LOG_S = 0.25, 15.0


class Progress:
    """A thread does the printing, so that one slow operation still shows that it is at work."""

    def __init__(self, stream: TextIO | None, interval: float | None = None) -> None:
        self._stream, self._is_terminal = stream, bool(stream and stream.isatty())
        self._interval = interval or (_TERMINAL_S if self._is_terminal else _LOG_S)
        self._text, self._done = "starting", threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def show(self, text: str) -> None:
        self._text = text

    def __enter__(self) -> Progress:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if self._is_terminal:
            self._write("\r\x1b[K")

    def _follow(self) -> None:
        while not self._done.wait(self._interval):
            line = f"firstfault: {printable(self._text)}"
            width = shutil.get_terminal_size().columns - 1
            self._write(f"\r\x1b[K{line[:width]}\r" if self._is_terminal else f"{line}\n")

    def _write(self, text: str) -> None:
        if self._stream is None:  # It was closed before the start.
            return
        with suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()
