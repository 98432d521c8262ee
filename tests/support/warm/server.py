"""Run what `client.py` is given in a fork of a process that has made its imports already.

    server.py LISTENING_DESCRIPTOR LIFELINE_DESCRIPTOR MODULE...

`package.*` stands for a package and all that is in it. The server ends when the lifeline closes.
"""

import atexit
import ctypes
import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import types
from contextlib import suppress

TIME_LIMIT_S = 300
status = None  # Of the program, once its last line has run.


def preload(name):
    module = importlib.import_module(name.removesuffix(".*"))
    if name.endswith(".*"):
        for part in pkgutil.walk_packages(getattr(module, "__path__", []), name[:-1]):
            importlib.import_module(part.name)


def serve(listener, lifeline):
    """Returns only in a child: the client's streams, folder, arguments and environment."""
    clients, (ended, wakes) = {}, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakes)
    while True:
        ready = select.select([listener, ended, lifeline], [], [])[0]
        if lifeline in ready:
            os.killpg(0, signal.SIGKILL)  # The server's own group: itself and what it started.
        if ended in ready:
            os.read(ended, 4096)
            while clients and (child := os.waitpid(-1, os.WNOHANG))[0]:
                with suppress(OSError, KeyError), clients.pop(child[0]) as client:
                    client.send(b"%d" % os.waitstatus_to_exitcode(child[1]))
        if listener in ready:
            client = listener.accept()[0]
            if pid := os.fork():
                clients[pid] = client
                continue
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            streams = socket.recv_fds(client, 1, 3)[1]
            with client.makefile("rb") as request:
                job = marshal.load(request)
            for opened in (listener, client, *clients.values()):
                opened.close()
            for descriptor in (ended, wakes, lifeline):
                os.close(descriptor)
            return streams, *job


def forget_seeds():
    """A program that forgets its seed must not seem to repeat."""
    for name, function in [("torch", "manual_seed"), ("paddle", "seed"), ("numpy.random", "seed")]:
        if name in sys.modules:
            getattr(sys.modules[name], function)(int.from_bytes(os.urandom(3), "little"))


def run(arguments):
    if "FIRSTFAULT_RUN" in os.environ:
        from firstfault.watched import bootstrap, sites

        sites.treat_as_plumbing(os.path.dirname(__file__))
        bootstrap.start()
    elif arguments[:2] != ["-m", "firstfault"]:  # A plain program finds nothing of ours loaded.
        for name in [name for name in sys.modules if name.partition(".")[0] == "firstfault"]:
            del sys.modules[name]
    sys.modules["_server"] = sys.modules["__main__"]
    sys.modules["__main__"] = program = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.path[0], sys.argv = os.getcwd(), arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    program.__file__ = os.path.abspath(arguments[0])
    sys.path[0], sys.argv = os.path.dirname(program.__file__), arguments
    with open(program.__file__, "rb") as file:
        code = compile(file.read(), program.__file__, "exec")
    exec(code, vars(program))


def leave():
    """Free the program's objects, but not the framework's: that takes longer than most programs."""
    if status is None:
        return
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


def main():
    global status
    atexit.register(leave)  # The first, so that it runs last.
    inherited = set(os.environ)
    for name in sys.argv[3:]:
        preload(name)
    gc.freeze()  # Or each collection in a child would copy all of these objects.
    listener, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    streams, folder, arguments, environment = serve(listener, lifeline)
    signal.alarm(TIME_LIMIT_S)
    for descriptor, stream in enumerate(streams):
        os.dup2(stream, descriptor)
        os.close(stream)
    os.chdir(folder)
    for name in inherited - environment.keys():
        os.environ.pop(name, None)
    os.environ.update(environment)
    forget_seeds()
    try:
        run(arguments)
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise
    except Exception:
        status = 1
        raise


main()
