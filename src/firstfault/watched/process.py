"""The state of one watched process, shared by the framework adapters."""

from __future__ import annotations

import os
import sys
import traceback
from _thread import get_ident
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from firstfault.errors import FaultError
from firstfault.watched import channel, counters, events, imports, provenance, sites
from firstfault.watched.crash_dump import CrashDump
from firstfault.watched.settings import Settings

LIBRARIES = (
    *("torch", "torchvision", "torchaudio", "triton", "numpy", "transformers", "tokenizers"),
    *("datasets", "accelerate", "peft", "deepspeed", "lightning", "pytorch_lightning", "timm"),
    *("trl", "diffusers", "paddle", "tensorflow", "jax", "onnxruntime"),
)
_MOST_ANNOUNCED_SITES = 20_000  # A cap on the event file, for programs that generate code.


class Process:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.attached = True
        self.failed = False  # The program met an uncaught exception, or exits with an error.
        self.casualty = "program"  # Or "test" or "thread", if that exception ended no more.
        self.shield = Shield(self.detach)
        self.scratch = False  # True in a fork of ours that lives for one replay.
        self.is_standby = False  # True in the copy that runs untaped steps again.
        self.errands: list[tuple[Any, ...]] = []  # What either leaves for its parent to do.
        # Quick ones, that must be heard even if a launcher ends us a moment later.
        self.before_exception: list[Callable[[BaseException], None]] = []
        self.on_exception: list[Callable[[BaseException], None]] = []
        self.on_shortage: list[Callable[[BaseException], None]] = []  # For lack of memory instead.
        self.on_failure: list[Callable[[], None]] = []
        self.on_end: list[Callable[[], None]] = []
        self.on_detach: list[Callable[[], None]] = []
        self.on_fork: list[Callable[[], None]] = []
        self._forking_scratch: int | None = None  # The thread that is making such a fork.
        self._crash_dump = CrashDump(has_reader=not settings.in_process)
        self._open()
        self._crash_dump.install(self.channel.stem)

    def _open(self) -> None:
        self.channel = channel.Channel(self.settings.events, self.settings.launcher)
        self.counters = self.channel.counters
        self._announced: set[int] = set()
        self._unchecked: set[str] = set()
        self._libraries: dict[str, str] = {}
        self.channel.send(events.Started(os.getpid(), sys.version.split()[0], sys.executable))

    def after_fork(self) -> None:
        if self._forking_scratch == get_ident():
            self.scratch, self.errands = True, []
            self.channel.divert(lambda event: self.run_errand(_send, event))
            self._crash_dump.uninstall()
            return
        if not self.is_standby:
            self._open()
            self._crash_dump.redirect(self.channel.stem)
        for callback in self.on_fork:
            with self.shield:
                callback()

    def become_standby(self) -> None:
        """The program itself tells of all else that happens here."""
        self.is_standby = True
        self.channel.divert(
            lambda event: (
                self.run_errand(_send, event) if type(event) is events.NotChecked else None
            )
        )
        self._crash_dump.uninstall()

    def fork_scratch(self) -> int:
        """As `os.fork`, for a copy that lives for one replay."""
        self._forking_scratch = get_ident()
        try:
            return os.fork()
        finally:
            self._forking_scratch = None

    def run_errand(self, errand: Callable[..., None], *arguments: object) -> None:
        """Call `errand` with the process that may write to files: this one, or a fork's parent."""
        if self.scratch or self.is_standby:
            self.errands.append((errand, *arguments))
        else:
            errand(self, *arguments)

    def around_signal_setup(self, set_handlers: Callable[[], None]) -> None:
        """Let a framework install its fatal-signal handlers, and run ours before them."""
        with self.shield:
            self._crash_dump.uninstall()
        set_handlers()
        with self.shield:
            self._crash_dump.install(self.channel.stem)

    def framework_loaded(self, name: str, version: str, problem: str | None = None) -> None:
        self._crash_dump.allow_backtraces()
        self.channel.send(events.FrameworkLoaded(name, version, problem))
        self.report_libraries()

    def report_libraries(self) -> None:
        found = {name: version for name in LIBRARIES if (version := provenance.version_of(name))}
        if found != self._libraries:
            self._libraries = found
            self.channel.send(events.Libraries(found))

    def mark(self, site: sites.Site | None) -> None:
        """Leave the line that is running where the launcher finds it after a SIGKILL."""
        if site is None:
            return
        if site.number not in self._announced:
            if len(self._announced) >= _MOST_ANNOUNCED_SITES:
                return
            self._announced.add(site.number)
            self.channel.send(events.Line(site.number, site.code.co_filename, site.line))
        self.counters.cells[counters.SITE] = site.number

    def when_imported(self, module: str, act: Callable[[], None]) -> Callable[[], None]:
        """A fault in `act` does not fail the program's import. Returns what ends the wait."""

        def shielded() -> None:
            with self.shield:
                act()

        return imports.when_imported(module, shielded)

    def relay_from(self, frame: FrameType) -> sites.Relay:
        """What makes a call as if from this frame; if that fails, from ours."""
        try:
            return sites.site_of(frame).relay or sites.caller(frame)[1]
        except Exception as error:
            self.fail(error)
            return sites.DIRECT

    def note_failure(self, casualty: str | None = None) -> None:
        self.failed, self.casualty = True, casualty or self.casualty

    def ending(self, error: BaseException) -> str:
        subject = "The test failed" if self.casualty == "test" else f"The {self.casualty} ended"
        return f"{subject} with {type(error).__name__}."

    def not_checked(self, text: str) -> None:
        """Say, once, that something could not be watched."""
        if text not in self._unchecked:
            self._unchecked.add(text)
            self.channel.send(events.NotChecked(text))

    def say(self, text: str) -> None:
        self.channel.send(events.Message(text))

    def report_failure(self, error: BaseException, rules: list[str] | None = None) -> None:
        details = "".join(traceback.format_exception(error))
        self.channel.send(events.Failed(type(error).__name__, details, rules))

    def detach(self, error: BaseException) -> None:
        """Our own code failed. Stop watching, say so once, and let the program go on."""
        if not self.attached or self.scratch:
            return
        self.attached = False
        self.report_failure(error)
        for callback in self.on_detach:
            with self.shield:
                callback()

    def fail(self, error: Exception) -> None:
        """What `shield` does, for code too hot for a `with` statement."""
        if is_for_the_program(error):
            raise error
        self.detach(error)


def _send(process: Process, event: events.Event) -> None:
    if isinstance(event, events.NotChecked):
        process.not_checked(event.text)
    else:
        process.channel.send(event)


class Shield:
    """Keeps a failure of ours from reaching the program."""

    __slots__ = ("_give_up",)

    def __init__(self, give_up: Callable[[Exception], None]) -> None:
        self._give_up = give_up

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or is_for_the_program(error):
            return False
        self._give_up(error)
        return True


def is_for_the_program(error: Exception) -> bool:
    """Whether an exception that passes through our code is no failure of that code."""
    return isinstance(error, FaultError) or raised_by_signal_handler(error.__traceback__)


def raised_by_signal_handler(trace: TracebackType | None) -> bool:
    """A handler's exception, such as a time-out, surfaces in whatever code is running."""
    import signal

    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers)  # Of a partial.
    codes = {id(getattr(function, "__code__", None)) for function in functions}
    return any(id(entry.tb_frame.f_code) in codes for entry in sites.traceback_entries(trace))
