"""What the program does with a non-finite number that it has read: print it, or test it."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from firstfault.watched import lines, nan_tests, sites
from firstfault.watched.process import Process

_LINES_WAITED = 40  # A test follows the reading, or the printing, within a few statements.
_MOST_WATCHED_LINES = 100_000  # A cap on the time that watching adds to a long validation.
# As numbers print; "NaN" alone is more often a word in a message.
_PRINTED_NAN = re.compile(r"(?<![A-Za-z_])nan(?![A-Za-z_])|[:=] ?NaN")
_PRINTED_INF = re.compile(r"(?<![A-Za-z_-])inf(?![A-Za-z_])|[:=] ?Infinity")


class Reactions:
    def __init__(
        self, process: Process, on_test: Callable[[], None], on_print: Callable[[str], None]
    ) -> None:
        self._process, self._on_test, self._on_print = process, on_test, on_print
        self._listening: list[tuple[Any, Callable[[str], Any]]] = []
        self._printed: set[re.Pattern[str]] = set()
        self._postponed: dict[object, tuple[Callable[[], object], int]] = {}  # Until that line.
        self._lines_seen = self._watched_until = 0
        self.is_waiting = False  # For a test.
        self.has_tested = False  # The last such number that it got hold of.

    def unless_tested(self, frame: FrameType, key: object, action: Callable[[], object]) -> None:
        """Act at once where no test can follow. Otherwise watch the next lines for one."""
        self.has_tested = False
        if nan_tests.has_led_here(frame):
            self._tested()
        elif not nan_tests.may_test(frame):
            self.settle()
            action()
        elif lines.can_watch():
            frames = list(filter(sites.is_users, sites.frames_from(frame)))
            self._postponed.setdefault(key, (action, self._lines_seen + _LINES_WAITED))
            self._watched_until, self.is_waiting = self._lines_seen + _MOST_WATCHED_LINES, True
            lines.watch(frames, self._on_line)
            lines.step_into(nan_tests.helpers(frames[0]))
        else:
            self._process.not_checked("a NaN that the program may test, as another tool traces it")

    def settle(self) -> None:
        """No test has come, and the program trains on or ends."""
        self._stop_watching()
        self._catch_up(math.inf)

    def forget(self) -> None:
        self._postponed.clear()
        self._stop_watching()
        self.stop_listening()

    def listen_for(self, value: float) -> None:
        self._printed.add(_PRINTED_NAN if value != value else _PRINTED_INF)
        if not self._listening:
            for stream in (sys.stdout, sys.stderr):
                with suppress(AttributeError, TypeError):
                    self._listen_to(stream)

    def stop_listening(self) -> None:
        for stream, write in self._listening:
            if vars(stream).get("write") is write:
                del stream.write
        self._listening.clear()
        self._printed.clear()

    def _listen_to(self, stream: Any) -> None:
        if "write" in vars(stream):
            return
        write = stream.write

        def listening_write(text: str) -> Any:
            written = write(text)
            with self._process.shield:
                if isinstance(text, str) and any(p.search(text) for p in self._printed):
                    self._on_printed(sys._getframe(1))
            return written

        stream.write = listening_write
        self._listening.append((stream, listening_write))

    def _on_printed(self, frame: FrameType) -> None:
        place = sites.location_of(sites.user_site(frame))
        where = f" (line {place.line})" if place else ""
        aftermath = f"The program printed the value{where} and went on."
        self.unless_tested(frame, "printed", partial(self._on_print, aftermath))

    def _on_line(self, frame: FrameType, event: str) -> None:
        with self._process.shield:
            self._lines_seen += 1
            is_over = event == "return" and not nan_tests.may_test(frame.f_back)
            if is_over or self._lines_seen >= self._watched_until:
                self.settle()
            elif event == "line" and nan_tests.is_testing(frame):
                self._tested()
            elif event == "line":
                self._catch_up(self._lines_seen)
                lines.step_into(nan_tests.helpers(frame))
            elif event == "return" and frame.f_back:  # The caller's line goes on.
                lines.step_into(nan_tests.helpers(frame.f_back))

    def _tested(self) -> None:
        self.has_tested = True
        self._on_test()

    def _catch_up(self, now: float) -> None:
        for key, (action, until) in list(self._postponed.items()):
            if until <= now and self._postponed.pop(key, None):
                action()

    def _stop_watching(self) -> None:
        self.is_waiting = False
        lines.stop(self._on_line)
