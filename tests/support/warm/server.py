"""Run each script that `client.py` is given, in a fork of a process that has imported PyTorch.

The imports take longer than most test programs do.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import types

TIME_LIMIT_S = 300


def serve(listener):
    """Returns only in a child, which then ends as an interpreter does."""
    import torch
    import torch._dynamo  # The first optimizer would import it.

    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()  # Or each child would spend a second on these objects as it exits.
    while True:
        with listener.accept()[0] as client:
            _, streams, *_ = socket.recv_fds(client, 1, 3)
            folder, arguments, environment = json.loads(client.makefile().readline())
            if child := os.fork():
                list(map(os.close, streams))
                client.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())
                continue
        listener.close()
        signal.alarm(TIME_LIMIT_S)
        for descriptor, stream in enumerate(streams):
            os.dup2(stream, descriptor)
            os.close(stream)
        os.chdir(folder)
        os.environ.update(environment)
        sys.path[0], sys.argv = folder, arguments
        torch.seed()  # A program that forgets its seed must not seem to repeat.
        return


def main():
    serve(socket.socket(fileno=int(sys.argv[1])))
    if "FIRSTFAULT_RUN" in os.environ:
        from firstfault.watched import bootstrap, sites

        sites.treat_as_plumbing(os.path.dirname(__file__))
        bootstrap.start()
    program = types.ModuleType("__main__")
    program.__file__ = os.path.abspath(sys.argv[0])
    sys.modules["_server"], sys.modules["__main__"] = sys.modules["__main__"], program
    with open(program.__file__, "rb") as file:
        code = compile(file.read(), program.__file__, "exec")
    exec(code, vars(program))


main()
