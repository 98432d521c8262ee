"""Interpreters that start in milliseconds, since the imports take longer than most programs do.

Each is a fork of a server, which all workers share. FIRSTFAULT_TEST_COLD=1 uses real ones instead.
"""

import fcntl
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
_FOLDER = "FIRSTFAULT_TEST_SERVERS"


@contextmanager
def servers():
    """Every server ends with this block, or with this process. A worker uses its parent's."""
    if _FOLDER in os.environ:
        yield
        return
    folder = os.environ[_FOLDER] = tempfile.mkdtemp(prefix="warm-")
    os.mkfifo(f"{folder}/lifeline")
    with open(f"{folder}/lifeline", "r+b", buffering=0):
        yield
    shutil.rmtree(os.environ.pop(_FOLDER))


def interpreter(modules, environment):
    """The path of what runs a script or `-m MODULE`, with these modules imported already."""
    if os.environ.get("FIRSTFAULT_TEST_COLD"):
        return sys.executable
    kind = repr((modules, environment["OMP_NUM_THREADS"]))
    folder = Path(os.environ[_FOLDER], f"{zlib.crc32(kind.encode()):08x}")
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "python").exists():
            _start(folder, modules, environment)
    return folder / "python"


def _start(folder, modules, environment):
    lifeline = os.open(folder.parent / "lifeline", os.O_RDONLY | os.O_NONBLOCK)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        descriptors = [listener.fileno(), lifeline]
        subprocess.Popen(
            [sys.executable, HERE / "server.py", *map(str, descriptors), *modules],
            env=environment,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    os.close(lifeline)
    client = shlex.join(map(str, [sys.executable, "-IS", HERE / "client.py", folder / "socket"]))
    (folder / "python").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    (folder / "python").chmod(0o755)
