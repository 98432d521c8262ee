"""The PaddlePaddle adapter. It imports Paddle only once that has loaded."""

from __future__ import annotations

import re
from contextlib import ExitStack

from firstfault.watched.crash_dump import run_ours_first
from firstfault.watched.process import Process

MAJOR = 3


def prepare(process: Process, version: str) -> None:
    """Raises ImportError or AttributeError for a release that cannot be watched."""
    run_ours_first(process.around_signal_setup)
    if not re.match(rf"{MAJOR}\.|0\.0\.0", version):  # A build from source is 0.0.0.
        raise ImportError(f"{MAJOR}.x is")
    from firstfault.frameworks.paddle.base import private

    private.probe()


def attach(process: Process, undo: ExitStack) -> None:
    from firstfault.frameworks.paddle.hooks import attach as wiring

    undo.callback(wiring.attach(process))
