"""What the program does with a non-finite number that it has read: print it, or test it."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse
from types import CodeType, FrameType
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
        self, process: Process, on_test: Callable[[], None], on_print: Callable[[str, bool], None]
    ) -> None:
        """`on_print` gets what to say, and whether the program is past any test of the value."""
        self._process = process
        self._on_test = on_test
        self._on_print = on_print
        self._listening: list[tuple[Any, Callable[[str], Any]]] = []
        self._printed: set[re.Pattern[str]] = set()
        self._postponed: dict[object, tuple[Callable[[], object], int]] = {}  # Until that line.
        self._printed_at: str | None = None  # While a test may yet follow.
        self._lines: dict[tuple[int, int], tuple[list[nan_tests.Test], list[CodeType]]] = {}
        self._lines_seen = self._watched_until = 0
        self.is_waiting = False  # For a test.

    def on_read(self, tensor: object, frame: FrameType, look: Callable[[], object]) -> None:
        """`look` is for the value's cause. Where a test may follow, it waits for a few lines."""
        if not nan_tests.may_test(frame):
            look()
        elif nan_tests.is_testing(frame, tensor):
            self._on_test()
        elif self._watch(frame):
            until = self._lines_seen + _LINES_WAITED
            self._postponed.setdefault(sites.user_site(frame), (look, until))

    def postponed_looks(self) -> list[Callable[[], object]]:
        return [action for key, (action, _) in self._postponed.items() if key != "print"]

    def settle(self, frame: FrameType | None) -> None:
        """No test has come, and watching ends. The program goes on in this frame."""
        printed_at = self._printed_at
        self._stop_watching()
        self._catch_up(math.inf)
        if printed_at is not None:
            self._judge_print(printed_at, is_past=not nan_tests.could_still_test(frame))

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
        if not nan_tests.may_test(frame):
            self._printed_at = where
            self.settle(None)
        elif not self._watch(frame):
            self._judge_print(where, is_past=False)
        elif self._printed_at is None:
            self._printed_at = where
            self._postponed["print"] = (self._look_back, self._lines_seen + _LINES_WAITED)

    def _look_back(self) -> None:
        if self.is_waiting and not nan_tests.could_still_test(sys._getframe()):
            self.settle(None)

    def _judge_print(self, where: str, *, is_past: bool) -> None:
        then = " and went on" if is_past else ", and may test it later"
        self._on_print(f"The program printed the value{where}{then}.", is_past)

    def _watch(self, frame: FrameType) -> bool:
        frames = nan_tests.users_frames(frame)
        if not lines.can_watch() or any(nan_tests.keeps_its_locals(f.f_code) for f in frames):
            self._process.not_checked("whether the program tests a NaN that it has read")
            return False
        self._watched_until, self.is_waiting = self._lines_seen + _MOST_WATCHED_LINES, True
        lines.watch(frames, self._on_event)
        self._enter_line(frames[0])
        return True

    def _on_event(self, frame: FrameType, event: str) -> None:
        with self._process.shield:
            if event == "opcode":
                running = (test for test in self._line(frame)[0] if frame.f_lasti in test.offsets)
                if any(nan_tests.is_given_nan(test, nan_tests.scope_of(frame)) for test in running):
                    self._on_test()
            elif event == "return" and not nan_tests.may_test(frame.f_back):
                self.settle(None)
            elif event == "return" and frame.f_back and sites.is_users(frame.f_back):
                self._enter_line(frame.f_back)  # It goes on.
            elif event == "line":
                self._lines_seen += 1
                self._enter_line(frame)
                self._catch_up(self._lines_seen)
                if self._lines_seen >= self._watched_until:
                    self.settle(frame)

    def _enter_line(self, frame: FrameType) -> None:
        """A line may run without its test, as after `and`. So there each instruction counts."""
        tests, helpers = self._line(frame)
        frame.f_trace_opcodes = bool(tests)
        lines.step_into(helpers)

    def _line(self, frame: FrameType) -> tuple[list[nan_tests.Test], list[CodeType]]:
        code, line = frame.f_code, frame.f_lineno
        if (id(code), line) not in self._lines:
            scope = nan_tests.scope_of(frame)
            tests = [test for test in nan_tests.tests_in(code, scope) if test.line == line]
            helpers = nan_tests.helpers_in(code, scope, line)
            self._lines[id(code), line] = tests, [*filterfalse(nan_tests.keeps_its_locals, helpers)]
        return self._lines[id(code), line]

    def _catch_up(self, now: float) -> None:
        for key, (action, until) in list(self._postponed.items()):
            if until <= now and key in self._postponed:
                del self._postponed[key]
                action()

    def _stop_watching(self) -> None:
        self.is_waiting, self._printed_at, self._lines = False, None, {}
        lines.stop(self._on_event)
