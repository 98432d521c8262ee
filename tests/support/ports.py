"""Ports for the servers that tests start."""

import socket
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """Bound, so that no other test is given it. Nothing listens, so a server may bind it too."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
