"""The PyTorch adapter."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable

from firstfault.watched import sites
from firstfault.watched.process import Process

OLDEST = (2, 9)


def attach(process: Process) -> Callable[[], None] | None:
    """Called once `import torch` has finished. Returns what undoes it."""
    torch = sys.modules["torch"]
    version = str(getattr(torch, "__version__", "unknown"))
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        problem = f"torch {version} is not supported ({oldest} or later is)"
        process.framework_loaded("torch", version, problem)
        return None
    try:
        from firstfault.frameworks.torch.base import private

        private.probe()
    except (ImportError, AttributeError) as error:
        process.framework_loaded("torch", version, f"torch {version} is not supported ({error})")
        return None
    from firstfault.frameworks.torch.base.patching import undoing
    from firstfault.frameworks.torch.hooks import attach as wiring

    sites.treat_as_plumbing(os.path.dirname(torch.__file__ or ""))
    process.framework_loaded("torch", version)
    try:
        wiring.attach(process)
    except BaseException:
        undoing.close()
        raise
    return undoing.close
