"""Signals reach the program as they would alone, once each."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.harness import FIRSTFAULT, environment, place

# Waiting takes the lowest first. Handlers of signals that come together may run in any order.
ECHOES = """
    import os, signal
    every = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    for number in every:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, every)
    print(os.getpid(), flush=True)
    while True:
        print(int(signal.sigwait(every)), flush=True)
"""
LAST = signal.SIGRTMAX
JOB_CONTROL = [signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT]
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, LAST, *JOB_CONTROL})


@contextmanager
def job(folder, program, prepare=lambda: None):
    """In a group of its own, as a shell starts it. Yields the program's pid too."""
    with subprocess.Popen(
        [*FIRSTFAULT, "run", "train.py"],
        cwd=place(folder, program),
        env=environment(TMPDIR=str(folder)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: (os.setpgrp(), prepare()),
    ) as launcher:
        try:
            yield launcher, int(launcher.stdout.readline())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


def received(launcher):
    """The launcher passes signals on in their order, so none comes after this one."""
    launcher.send_signal(LAST)
    return sorted(iter(lambda: int(launcher.stdout.readline()), LAST))


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to us", "to the group"])
def test_every_signal_reaches_the_program_once(tmp_path, send):
    sent = [*CATCHABLE, *[signal.SIGRTMIN] * 20]  # Real-time signals queue.
    with job(tmp_path, ECHOES) as (launcher, _):
        for number in sent:
            send(launcher.pid, number)
        assert received(launcher) == sorted(sent)

        for number in JOB_CONTROL:
            send(launcher.pid, number)
            assert received(launcher) == [number]


def test_ways_of_sending_do_not_disturb_each_other(tmp_path):
    def as_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with job(tmp_path, ECHOES, as_nohup) as (launcher, _):
        for send in (os.killpg, os.kill, os.kill, os.killpg):
            send(launcher.pid, signal.SIGHUP)
            assert received(launcher) == [signal.SIGHUP]


@pytest.mark.parametrize(
    ("number", "stop", "go_on"),
    [
        (signal.SIGTSTP, os.kill, os.kill),
        (signal.SIGTSTP, os.killpg, os.killpg),
        (signal.SIGSTOP, os.killpg, os.kill),
    ],
)
def test_job_stops_and_goes_on_as_one(tmp_path, number, stop, go_on):
    program = "import os; print(os.getpid(), flush=True); print(input())"
    with job(tmp_path, program) as (launcher, pid):
        stop(launcher.pid, number)

        assert os.WSTOPSIG(os.waitpid(launcher.pid, os.WUNTRACED)[1]) == number
        assert number == signal.SIGSTOP or ") T " in Path(f"/proc/{pid}/stat").read_text()
        go_on(launcher.pid, signal.SIGCONT)
        assert (launcher.communicate(b"on\n")[0], launcher.returncode) == (b"on\n", 0)


def test_signal_for_the_programs_parent_reaches_ours(tmp_path):
    place(tmp_path, "import os; os.kill(os.getppid(), 10); input()")
    parent = f"""
import signal, subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [10])
with subprocess.Popen({[*FIRSTFAULT, "run", "train.py"]}, stdin=subprocess.PIPE) as launcher:
    signal.sigwait([10])
    launcher.communicate(b"on")
raise SystemExit(launcher.returncode)
"""

    assert subprocess.run([sys.executable, "-c", parent], cwd=tmp_path, timeout=250).returncode == 0


def test_program_inherits_what_it_would_alone(tmp_path):
    def unusual():
        for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGTSTP, signal.SIGRTMIN):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGPIPE])

    def shown(*command):
        words = [*command, "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status", "missing"]
        done = subprocess.run(words, cwd=tmp_path, preexec_fn=unusual, capture_output=True)
        return done.returncode, done.stdout

    assert shown(*FIRSTFAULT, "run", "--") == shown()


def test_launcher_dies_of_the_programs_real_time_signal(tmp_path):
    with job(tmp_path, "import os; print(os.getpid(), flush=True); input()") as (launcher, _):
        launcher.send_signal(signal.SIGRTMIN + 1)

        assert launcher.wait() == -(signal.SIGRTMIN + 1)
