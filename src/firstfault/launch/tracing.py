"""Run any program with its loader's log switched on, and read along with what it prints."""

from __future__ import annotations

import ast
import glob
import os
import select
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from firstfault.doctor import ending, symptoms, trace
from firstfault.doctor.hindsight import Traced
from firstfault.doctor.packages import listing
from firstfault.launch.child import Child
from firstfault.launch.redaction import redact
from firstfault.native.crash_files import signal_name
from firstfault.native.limits import shared_memory, these_limits
from firstfault.observations.limits import Limits

MOST_LOGS = 2000
_MOST_LOG_BYTES = 256 * 2**20
_KEPT_BYTES = 2 * 2**20  # Of the start of each stream, and of its end.
_POLL_S = 0.05
_DRAIN_S = 0.5  # A daemon that the program left may hold its streams for ever.


def run_traced(command: Sequence[str], scratch: str) -> Traced:
    logs = Path(scratch, "loader")
    logs.mkdir()
    variables = {**os.environ, **trace.VARIABLES, "LD_DEBUG_OUTPUT": str(logs / "log")}
    jars = dict.fromkeys(_named_jars(command))
    copies = [_Copy(1), _Copy(2)]
    with copies[0].in_place(), copies[1].in_place():
        child = Child(command, variables)
    finished, limits = threading.Event(), these_limits()

    def watch() -> None:
        """Java keeps its JARs open, however it was told of them; /dev/shm empties at the end."""
        nonlocal limits
        while not finished.wait(_POLL_S):
            jars.update(dict.fromkeys(_open_jars(logs)))
            free = shared_memory()[1]
            if free is not None and free < (limits.shared_free_bytes or 0):
                limits = replace(limits, shared_free_bytes=free)

    at_end: list[Limits] = []

    def read_limits(pid: int) -> None:
        with suppress(OSError):  # It is another user's.
            at_end.append(these_limits(pid))

    threads = [threading.Thread(target=copy.follow, args=[finished]) for copy in copies]
    threads.append(threading.Thread(target=watch))
    for thread in threads:
        thread.start()
    returncode = child.wait(read_limits).returncode
    finished.set()
    for thread in threads:
        thread.join()
    images, gaps = _read(logs)
    # Of several processes, any may have failed, under limits of its own.
    has_own_limits = bool(at_end) and listing(str(logs)) == [f"log.{child.pid}"]
    if has_own_limits:
        limits = replace(at_end[-1], shared_free_bytes=limits.shared_free_bytes)
    streams = [copy.text for copy in reversed(copies)]
    last_words = symptoms.last_words(streams[0].strip() or streams[1])
    return Traced(
        returncode=returncode,
        signal=signal_name(-returncode) if returncode < 0 else None,
        images=images,
        symptoms=ending.recognise(streams),
        limits=limits,
        has_own_limits=has_own_limits,
        failure=ending.exception(streams),
        last_words=redact({"message": last_words}, command)["message"],
        imports=_only_imports(command),
        jars=list(dict.fromkeys(map(os.path.realpath, jars))),
        gaps=[*gaps, *(["the middle of the output"] if any(c.is_cut for c in copies) else [])],
    )


class _Copy:
    """Passes one of the program's streams on. A terminal stays a terminal to it."""

    def __init__(self, descriptor: int) -> None:
        self.is_cut = False
        self._descriptor = descriptor
        self._head, self._tail = bytearray(), bytearray()
        if os.isatty(descriptor):
            import fcntl
            import termios
            import tty

            self._reader, self._writer = os.openpty()
            tty.setraw(self._writer)
            size = fcntl.ioctl(descriptor, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._writer, termios.TIOCSWINSZ, size)
        else:
            self._reader, self._writer = os.pipe()

    @property
    def text(self) -> str:
        return (self._head + self._tail).decode(errors="replace")

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """A child that starts meanwhile inherits it."""
        for stream in filter(None, [sys.stdout, sys.stderr]):
            stream.flush()
        saved = os.dup(self._descriptor)
        os.dup2(self._writer, self._descriptor)
        try:
            yield
        finally:
            os.dup2(saved, self._descriptor)
            os.close(saved)
            os.close(self._writer)

    def follow(self, finished: threading.Event) -> None:
        waited_s = 0.0
        with suppress(OSError):  # A terminal's end of file; or our own reader has gone.
            while waited_s < _DRAIN_S:
                started = time.monotonic()
                is_ready = select.select([self._reader], [], [], _POLL_S)[0]
                waited_s += max(time.monotonic() - started, 0.001) if finished.is_set() else 0
                if not is_ready:
                    continue
                if not (chunk := os.read(self._reader, 65536)):
                    break
                self._keep(chunk)
                while chunk:
                    chunk = chunk[os.write(self._descriptor, chunk) :]
        os.close(self._reader)

    def _keep(self, chunk: bytes) -> None:
        (self._head if len(self._head) < _KEPT_BYTES else self._tail).extend(chunk)
        self.is_cut |= len(self._tail) > _KEPT_BYTES
        del self._tail[:-_KEPT_BYTES]


def _only_imports(command: Sequence[str]) -> list[str]:
    """The modules of `python -c "import a, b"`, which can be run again to try a fix."""
    with suppress(SyntaxError, ValueError):
        body = ast.parse(command[2]).body if len(command) == 3 and command[1] == "-c" else []
        imports = [statement for statement in body if isinstance(statement, ast.Import)]
        if imports == body:
            return [alias.name for statement in imports for alias in statement.names]
    return []


def _named_jars(command: Sequence[str]) -> Iterator[str]:
    words = [*command, *([os.environ.get("CLASSPATH", "")] if "java" in command[0] else [])]
    for entry in (part for word in words for part in word.rpartition("=")[2].split(":")):
        paths = glob.glob(glob.escape(entry[:-1]) + "*.jar") if entry.endswith("*") else [entry]
        yield from (
            path for path in sorted(paths) if path.endswith(".jar") and os.path.isfile(path)
        )


def _open_jars(logs: Path) -> Iterator[str]:
    """Each process that the command started has a log, named for its id."""
    for name in listing(str(logs))[-MOST_LOGS:]:
        folder = f"/proc/{name.rpartition('.')[2]}/fd"
        for descriptor in listing(folder):
            with suppress(OSError):
                if (path := os.readlink(f"{folder}/{descriptor}")).endswith(".jar"):
                    yield path


def _read(logs: Path) -> tuple[list[trace.Image], list[str]]:
    """The last to end come first, where there are too many."""
    files = sorted(logs.iterdir(), key=lambda file: -file.stat().st_mtime_ns)
    images: list[trace.Image] = []
    left = _MOST_LOG_BYTES
    for count, file in enumerate(files):
        if count == MOST_LOGS or left <= 0:
            return images, [f"{len(files) - count:,} of the command's {len(files):,} processes"]
        with file.open("rb") as log:
            data = log.read(left)
        left -= len(data)
        images[:0] = trace.parse(os.fsdecode(data).split("\n"))
    return images, []
