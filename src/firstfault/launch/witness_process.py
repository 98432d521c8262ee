"""The script of the idle process that `witness.py` starts, with every signal blocked.

It writes one byte for each signal that it gets, and a zero for each empty line that it reads. The
first line holds the program's pid and the run's temporary folder.
"""

import os
import signal
import sys
from contextlib import suppress

os.set_blocking(1, False)
signal.set_wakeup_fd(1, warn_on_full_buffer=False)
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_SETMASK, ())

pid, _, folder = sys.stdin.buffer.readline().decode().strip().partition(" ")
for _line in sys.stdin.buffer:
    with suppress(OSError):
        os.write(1, b"\0")

# A launcher that lives to see the program end kills us first. So it was killed itself.
if pid:
    with suppress(OSError):
        os.kill(int(pid), signal.SIGKILL)
if folder:
    import shutil

    shutil.rmtree(os.fsdecode(bytes.fromhex(folder)), ignore_errors=True)
