"""The PyTorch adapter."""

from __future__ import annotations

import os
import re
import sys

from firstfault.watch import sites
from firstfault.watch.process import Process

OLDEST = (2, 9)


def attach(process: Process) -> None:
    """Called once `import torch` has finished."""
    torch = sys.modules["torch"]
    version = str(getattr(torch, "__version__", "unknown"))
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        problem = f"torch {version} is not supported ({oldest} or later is)"
        process.framework_loaded("torch", version, problem)
        return
    try:
        from firstfault.frameworks.torch import private

        private.probe()
    except (ImportError, AttributeError) as error:
        process.framework_loaded("torch", version, f"torch {version} is not supported ({error})")
        return
    from firstfault.frameworks.torch import hooks
    from firstfault.frameworks.torch.watcher import Watcher

    sites.treat_as_plumbing(os.path.dirname(torch.__file__ or ""))
    process.framework_loaded("torch", version)
    hooks.install(Watcher(process))
