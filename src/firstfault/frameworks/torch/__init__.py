"""The PyTorch adapter. It imports PyTorch only once that has loaded."""

from __future__ import annotations

import re
from contextlib import ExitStack

from firstfault.watched.process import Process

OLDEST = (2, 9)


def prepare(process: Process, version: str) -> None:
    check_version(version)


def check_version(version: str) -> None:
    """Raises ImportError or AttributeError for a release that cannot be watched."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise ImportError(f"{'.'.join(map(str, OLDEST))} or later is")
    from firstfault.frameworks.torch.base import private

    private.probe()


def attach(process: Process, undo: ExitStack) -> None:
    from firstfault.frameworks.torch.base import device
    from firstfault.frameworks.torch.base.patching import undoing
    from firstfault.frameworks.torch.hooks import attach as wiring

    try:
        if process.settings.like_cuda:
            undoing.enter_context(device.faked())
        wiring.attach(process)
    except BaseException:
        undoing.close()
        raise
    undo.callback(undoing.close)
