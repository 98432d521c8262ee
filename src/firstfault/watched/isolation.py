"""Run a replay in a forked copy of the process, where it cannot touch the program."""

from __future__ import annotations

import os
import pickle
import select
import signal
import time
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from firstfault.watched.muting import without_warnings
from firstfault.watched.process import Process

Result = TypeVar("Result")
TIME_LIMIT_S = 120.0


class IsolationError(Exception):
    """The copy died or ran out of time."""


def can_fork() -> bool:
    # On macOS, system libraries abort in a forked child of a process with threads.
    return hasattr(os, "fork") and os.uname().sysname != "Darwin"


def in_fork(process: Process, work: Callable[[], Result], time_limit_s: float) -> Result:
    """Return what `work` returns there, which must be plain data."""
    try:
        reader, writer = os.pipe()
    except OSError as error:
        raise IsolationError(f"no pipe could be opened ({error.strerror})") from None
    try:
        try:
            pid = _fork(process)
            if pid == 0:
                _serve(work, writer)
        except OSError as error:
            raise IsolationError(f"the process could not be copied ({error.strerror})") from None
        finally:
            os.close(writer)
        try:
            answer = _collect(reader, time_limit_s)
        finally:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    finally:
        os.close(reader)
    try:
        succeeded, result = pickle.loads(answer)
    except (EOFError, pickle.UnpicklingError):
        raise IsolationError("the replay died") from None
    if not succeeded:
        raise IsolationError(result)
    return result  # type: ignore[no-any-return]


def _fork(process: Process) -> int:
    # Python and `tokenizers` both warn of a fork.
    added = "TOKENIZERS_PARALLELISM" not in os.environ
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    process.forking_scratch = get_ident()
    try:
        with without_warnings(DeprecationWarning):
            return os.fork()
    finally:
        process.forking_scratch = None
        if added:
            del os.environ["TOKENIZERS_PARALLELISM"]


def _serve(work: Callable[[], object], writer: int) -> NoReturn:
    try:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        # A signal sent to the whole group must not run the program's handlers a second time.
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        try:
            answer = pickle.dumps((True, work()))
        except Exception as error:
            answer = pickle.dumps((False, f"the replay failed with {type(error).__name__}"))
        with open(writer, "wb") as pipe:
            pipe.write(answer)
    finally:
        os._exit(0)


def _collect(reader: int, time_limit_s: float) -> bytes:
    deadline = time.monotonic() + time_limit_s
    waiting = select.poll()
    waiting.register(reader, select.POLLIN)
    chunks: list[bytes] = []
    while waiting.poll(max(0.0, deadline - time.monotonic()) * 1000):
        chunks.append(os.read(reader, 1 << 16))
        if not chunks[-1]:
            return b"".join(chunks)
    raise IsolationError(f"the replay took over {time_limit_s:.0f} s")
