"""The program as our child: same terminal, same descriptors, same signals."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from firstfault.errors import UsageError
from firstfault.launch import machine
from firstfault.launch.witness import Witness

_ASKING_TO_END = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_STOPPING = ("SIGTSTP", "SIGTTIN", "SIGTTOU")
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_ABOUT_US = ("SIGCHLD", "SIGPIPE", "SIGXFSZ", "SIGXCPU")  # Where the kernel sends them.
_HOLD_S = 0.1  # Slurm and systemd signal a job's processes one by one, within milliseconds.
_OF_THIS_THREAD = 0x20000000  # Linux's __WNOTHREAD. Our other threads wait for their own children.
_POLL_S = 0.01


class Ending(NamedTuple):
    pid: int
    returncode: int  # The exit status, or minus the signal.
    signals_received: tuple[str, ...]  # Those that usually ask a job to end.
    kernel_killed: bool | None  # Whether any process was killed for memory meanwhile.


class _Held(NamedTuple):
    due: float
    number: int
    sender: int | None  # 0 for the kernel or another container; None where the system does not say.
    is_cancelled: bool = False


class Child:
    """Passes on each signal that was sent to us alone, and none that the program got as well.

    A second SIGINT or SIGTERM makes many programs give up their orderly exit. Make it, and `wait`
    for it, on the main thread and before any other: threads inherit that signals are blocked.
    """

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], scratch: str = ""
    ) -> None:
        """`scratch` is a folder to delete if we are killed."""
        self.command = command
        self._kills_before = machine.out_of_memory_kills()
        self._signals: dict[str, None] = {}
        self._held: deque[_Held] = deque()
        self._asked_to_stop = False
        self._stopped_by: int | None = None
        self._witness: Witness | None = None
        try:
            if os.name == "posix":
                self._start(environment, scratch)
            else:
                self._process = subprocess.Popen(command, env=environment, close_fds=False)
                signal.signal(signal.SIGINT, _do_nothing)  # The console sends it to both.
        except OSError as error:
            self._stand_down()
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None

    @property
    def pid(self) -> int:
        return self._process.pid

    def _start(self, environment: Mapping[str, str], scratch: str) -> None:
        self._all = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._all)
        on_child = signal.signal(signal.SIGCHLD, _do_nothing)  # If ignored, no status is kept.

        def as_we_were_started() -> None:
            signal.signal(signal.SIGCHLD, on_child or signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        self._witness = Witness(self.command)
        early = signal.sigpending() - {signal.SIGCHLD}  # The program was not there to get these.
        self._process = subprocess.Popen(
            self.command, env=environment, close_fds=False, preexec_fn=as_we_were_started
        )
        self._witness.guard(self.pid, scratch)
        for number in early:
            self._note(signal.sigwait([number]))
            self._witness.also_got(number)
            self.send(number)

    def wait(self, last_look: Callable[[int], None] | None = None) -> Ending:
        """On Linux, `last_look` gets the program's id while the kernel still has its records."""
        while self._witness and not self._has_ended(last_look):
            if self._held and self._held[0].due <= time.monotonic():
                self._pass_on(self._held.popleft(), self._witness)
            elif self._stopped_by and self._asked_to_stop and not self._held:
                self._stop_too(self._stopped_by)
            elif not self._receive():
                if not self._held:
                    self._witness.forget_old()
                if sys.platform == "linux":
                    self._reap_copies(self._witness)
                time.sleep(_POLL_S)
        status = self._process.wait()
        self._stand_down()
        before = self._kills_before
        killed = None if before is None else machine.out_of_memory_kills() != before
        return Ending(self.pid, status, tuple(self._signals), killed)

    def send(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(OSError):
                os.kill(self.pid, number)

    def _reap_copies(self, witness: Witness) -> None:
        """The program's standby copies are our children, so that it sees none among its own."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT | _OF_THIS_THREAD
        while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid not in (
            self.pid,
            witness.pid,
        ):
            os.waitpid(ended.si_pid, 0)

    def _has_ended(self, last_look: Callable[[int], None] | None) -> bool:
        if last_look and sys.platform == "linux":
            changes = os.WEXITED | os.WSTOPPED | os.WCONTINUED
            if not os.waitid(os.P_PID, self.pid, changes | os.WNOHANG | os.WNOWAIT):
                return False
            last_look(self.pid)
        pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid:
            self._stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
            if not (self._stopped_by or os.WIFCONTINUED(status)):
                self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode is not None

    def _receive(self) -> bool:
        """Whether a signal was waiting."""
        if not signal.sigpending():
            return False
        if not hasattr(signal, "sigtimedwait"):  # macOS.
            number, sender, is_sent = signal.sigwait(self._all), None, False
        # Never with a timeout: after a stop that outlasts it, Python returns uninitialised memory.
        elif info := signal.sigtimedwait(self._all, 0):
            number, sender, is_sent = info.si_signo, info.si_pid, info.si_code <= 0
        else:
            return False
        if sender != os.getpid() and (is_sent or _name(number) not in _ABOUT_US):
            self._note(number)
            self._held.append(_Held(time.monotonic() + _HOLD_S, number, sender))
        return True

    def _note(self, number: int) -> None:
        if _name(number) in _ASKING_TO_END:
            self._signals[_name(number)] = None
        elif number == signal.SIGCONT or _name(number) in _STOPPING:
            self._asked_to_stop = number != signal.SIGCONT
            # The kernel drops a waiting stop at SIGCONT, and the reverse: so it may have for the
            # witness.
            undone = ("SIGCONT",) if self._asked_to_stop else _STOPPING
            self._held = deque(
                held._replace(is_cancelled=True) if _name(held.number) in undone else held
                for held in self._held
            )

    def _pass_on(self, held: _Held, witness: Witness) -> None:
        was_for_all = witness.also_got(held.number)
        if held.is_cancelled:
            return
        with suppress(OSError):
            if was_for_all:
                # Alone, it would lead the group that we lead, and could not have left it.
                if os.getpgid(self.pid) != os.getpgrp() == os.getpid():
                    self.send(held.number)
            elif held.sender != self.pid:
                self.send(held.number)
            elif parent := os.getppid():  # The program meant its parent.
                os.kill(parent, held.number)

    def _stop_too(self, number: int) -> None:
        """The shell waits for us to stop, and not for the program."""
        self._asked_to_stop = False
        if signal.SIGCONT not in signal.sigpending():
            is_plain = number != signal.SIGSTOP and signal.getsignal(number) == signal.SIG_DFL
            signal.raise_signal(number if is_plain else signal.SIGSTOP)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _stand_down(self) -> None:
        """A signal that comes once the program has ended must not cost the report."""
        witness, self._witness = self._witness, None
        if witness is None:
            return
        witness.dismiss()
        while self._receive():
            pass
        for number in self._all:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN
            if not is_ignored and _name(number) not in (*_FAULTS, *_STOPPING):
                signal.signal(number, _do_nothing)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def _do_nothing(number: int, frame: object) -> None:
    """Unlike SIG_IGN, this is not inherited."""


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Most real-time signals have none.
        return str(number)


def die_of(number: int) -> None:
    """End as the program did, so that our parent sees the same thing."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core would replace the program's.
    with suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
