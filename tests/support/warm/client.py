"""Stands in for `python`: has `server.py` run the arguments, and ends as that run does."""

import _signal
import _socket
import marshal
import os
import sys

# `socket`, `signal` and `json` would triple the time that this takes to start.
server = _socket.socket(_socket.AF_UNIX)
server.connect(sys.argv[1])
streams = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1, 2))
server.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
server.sendall(marshal.dumps((os.getcwd(), sys.argv[2:], dict(os.environ))))
status = int(server.recv(16))
if status < 0:
    if -status != _signal.SIGKILL:
        _signal.signal(-status, _signal.SIG_DFL)
    os.kill(os.getpid(), -status)
os._exit(status)
