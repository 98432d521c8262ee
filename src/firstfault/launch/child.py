"""The program as our child: same terminal, same descriptors, same signals."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from firstfault.errors import UsageError
from firstfault.launch import machine

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_WITNESS_WAIT_S = 0.1


class Ending(NamedTuple):
    pid: int
    returncode: int  # The exit status, or minus the signal.
    signals_received: tuple[str, ...]
    kernel_killed: bool | None  # Whether any process was killed for memory meanwhile.


class Child:
    """Passes on a signal sent to us alone, and not one that the whole group got, such as Ctrl-C.

    A second SIGINT or SIGTERM makes many programs give up their orderly exit. A handler cannot
    tell the two kinds apart, so an idle `cat` in our group stands witness: if it died, the program
    has had the signal too.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.command = command
        self._kills_before = machine.out_of_memory_kills()
        self._signals: list[str] = []
        self._early: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._witness = _start_witness()
        for name in _RELAYED:
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:  # Keeps `nohup` in force.
                signal.signal(number, self._relay)
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self._dismiss_witness()
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        for number in self._early:
            self.send(number)

    def wait(self) -> Ending:
        assert self._process
        status = self._process.wait()
        self._dismiss_witness()
        before = self._kills_before
        killed = None if before is None else machine.out_of_memory_kills() != before
        return Ending(self.pid, status, tuple(self._signals), killed)

    def send(self, number: int) -> None:
        if self._process:
            with suppress(OSError, ValueError):
                self._process.send_signal(number)

    def _relay(self, number: int, frame: Any) -> None:
        self._signals.append(signal.Signals(number).name)
        if self._process is None:
            self._early.append(number)
        elif self._process.returncode is None and not self._program_got(number):
            self.send(number)

    def _program_got(self, number: int) -> bool:
        witness = self._witness
        if witness is None:
            return number == signal.SIGINT
        try:
            status = witness.wait(_WITNESS_WAIT_S)
        except subprocess.TimeoutExpired:
            return False
        self._dismiss_witness()
        self._witness = _start_witness()
        with suppress(OSError):
            return status == -number and os.getpgid(self.pid) == os.getpgrp()
        return True

    def _dismiss_witness(self) -> None:
        witness, self._witness = self._witness, None
        if witness and witness.stdin:
            witness.kill()
            witness.stdin.close()
            witness.wait()


def _start_witness() -> subprocess.Popen[bytes] | None:
    if os.name != "posix":
        return None
    nowhere = subprocess.DEVNULL
    try:
        command = ["/bin/sh", "-c", "ulimit -c 0; exec cat"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
    except OSError:
        return None


def die_of(number: int) -> None:
    """End as the program did, so that our parent sees the same thing."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core would replace the program's.
    with suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
