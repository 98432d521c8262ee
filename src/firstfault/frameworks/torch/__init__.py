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
        from firstfault.frameworks.torch import private

        private.probe()
    except (ImportError, AttributeError) as error:
        process.framework_loaded("torch", version, f"torch {version} is not supported ({error})")
        return None
    from firstfault.frameworks.torch import hooks
    from firstfault.frameworks.torch.patching import patches, undoing
    from firstfault.frameworks.torch.watcher import Watcher

    sites.treat_as_plumbing(os.path.dirname(torch.__file__ or ""))
    process.framework_loaded("torch", version)
    try:
        watcher = Watcher(process)
        undoing.callback(watcher.numpy_warnings.remove)
        undoing.callback(patches.undo)
        undoing.callback(watcher.retire)
        hooks.install(watcher)
    except BaseException:
        undoing.close()
        raise
    return undoing.close
