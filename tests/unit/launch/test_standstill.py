"""After an uncaught stop, only a program that waits for ever is interrupted."""

import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.harness import TIME_LIMIT_S

from firstfault.launch.standstill import Standstill


@pytest.mark.parametrize(
    ("waits", "inside", "times"),
    [("time.sleep(1e5)", "nanosleep", 0), ("threading.Event().wait()", "futex", 1)],
)
def test_sleep_is_sat_out_and_a_wait_is_not(waits, inside, times):
    with subprocess.Popen([sys.executable, "-Sc", f"import threading, time; {waits}"]) as program:
        try:
            gives_up = time.monotonic() + TIME_LIMIT_S
            while inside not in Path(f"/proc/{program.pid}/wchan").read_text():
                assert time.monotonic() < gives_up
                time.sleep(0.01)
            run = SimpleNamespace(running_pids=lambda: [program.pid], work_so_far=0)
            standstill = Standstill(run)

            assert sum(standstill.has_just_set_in() for _ in range(100)) == times
        finally:
            program.kill()
