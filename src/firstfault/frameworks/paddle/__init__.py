"""The PaddlePaddle adapter."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable

from firstfault.watched import sites
from firstfault.watched.process import Process
from firstfault.watched.signal_handlers import run_ours_first

MAJOR = 3


def attach(process: Process) -> Callable[[], None]:
    """Called once `import paddle` has finished. Returns what takes every patch off again."""
    paddle = sys.modules["paddle"]
    version = str(getattr(paddle, "__version__", "unknown"))
    run_ours_first(process)
    try:
        if not re.match(rf"{MAJOR}\.|0\.0\.0", version):  # A build from source is 0.0.0.
            raise ImportError(f"{MAJOR}.x is")
        from firstfault.frameworks.paddle.base import private

        private.probe()
    except (ImportError, AttributeError) as error:
        process.framework_loaded("paddle", version, f"paddle {version} is not supported ({error})")
        return lambda: None
    from firstfault.frameworks.paddle.hooks import attach as wiring

    sites.treat_as_plumbing(os.path.dirname(paddle.__file__ or ""))
    process.framework_loaded("paddle", version)
    return wiring.attach(process)
