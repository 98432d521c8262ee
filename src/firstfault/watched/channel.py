"""The files through which one process speaks to the launcher."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from typing import Any

EVENTS, PULSE, PYTHON_STACK, NATIVE = ".events", ".pulse", ".stack", ".native"


class Channel:
    def __init__(self, folder: str) -> None:
        # The time tells apart two programs that had one pid, by exec or by reuse.
        self.stem = os.path.join(folder, f"{time.time_ns()}-{os.getpid()}")
        self.listeners: list[Callable[[str, dict[str, Any]], None]] = []  # In this process.

    def send(self, event: str, **fields: object) -> None:
        """Append one line. No descriptor is kept, for the program to close or run out of."""
        line = json.dumps({"event": event, **fields}, default=str) + "\n"
        try:
            with open(self.stem + EVENTS, "ab", buffering=0) as file:
                file.write(line.encode())
        except OSError:
            pass  # The launcher is gone or the disk is full; neither is the program's concern.
        for listener in self.listeners:
            listener(event, fields)
