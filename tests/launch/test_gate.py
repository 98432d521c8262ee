"""A run that was not watched to its end passes no gate, and is not called clean."""

import os
import shlex
import signal
import sys

import pytest
from support.harness import PROGRAMS, firstfault, place, warm_python, warm_watch, watch

HEALTHY = (PROGRAMS / "forward/fixed.py").read_text()
GATE = ("--out", "out", "--fail-on", "error")
# It lives until the report so far tells of it.
HIDES = """
import glob, torch, time
while not any("without firstfault" in open(f).read() for f in glob.glob("out/unfinished*")):
    time.sleep(0.05)
"""


def assert_fails_unwatched(run, gap):
    assert (run.status, run.report["outcome"]["failed_gate"], run.alarms) == (1, True, [])
    assert gap in run.stderr and "fails --fail-on" in run.stderr
    assert "no fault found" not in run.stderr


def test_healthy_run_passes(tmp_path):
    run = warm_watch(tmp_path, HEALTHY, "--fail-on", "warning")

    assert run.status == 0 and "no fault found" in run.stderr


@pytest.mark.parametrize(
    ("flags", "gap"), [(["-I"], "Nothing was watched"), ([], "did not import PyTorch")]
)
def test_run_without_a_watched_framework_fails(tmp_path, flags, gap):
    run = firstfault(tmp_path, "run", *GATE, "--", sys.executable, *flags, "-c", "pass")

    assert_fails_unwatched(run, gap)


def test_watched_wrapper_does_not_vouch_for_its_unwatched_child(tmp_path):
    wrapper = f"import subprocess, sys, torch; subprocess.run([sys.executable, '-Ic', {HIDES!r}])"

    run = watch(tmp_path, wrapper, "--fail-on", "error")

    assert_fails_unwatched(run, "loaded PyTorch without firstfault")
    assert not run.report["outcome"]["complete"]


def test_training_that_outlives_the_command_fails(tmp_path):
    os.mkfifo(tmp_path / "trained")
    waits = "import os, time; print(os.getpid(), file=open('trained', 'w')); time.sleep(250)"
    place(tmp_path, HEALTHY + waits)
    script = f"{shlex.quote(str(warm_python(1)))} train.py >/dev/null 2>&1 & cat trained"

    run = firstfault(tmp_path, "run", *GATE, "--", "sh", "-c", script)

    os.kill(int(run.stdout), signal.SIGKILL)
    assert_fails_unwatched(run, "still going when the command ended")


def test_crash_that_a_pipe_hides_is_told(tmp_path):
    place(tmp_path, HEALTHY + "raise ValueError('no such split')")
    script = f"{shlex.quote(str(warm_python(1)))} train.py | cat"

    run = firstfault(tmp_path, "run", "--out", "out", "--", "sh", "-c", script)

    assert (run.status, run.report["outcome"]["exception"]["message"]) == (0, "no such split")
    assert "firstfault: One of its processes ended with ValueError" in run.stderr
