"""A root-cause debugger for deep learning.

PYTEST_DONT_REWRITE: a watched pytest finds this package imported already, and would warn of it.
"""

import importlib
from typing import Any

from firstfault.api import clip_error, drop_bad_samples, run_in_float32
from firstfault.errors import FaultError

__all__ = ["FaultError", "clip_error", "drop_bad_samples", "run_in_float32"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Every watched process imports this package, and must not pay for `compare`."""
    if name in ("compare_models", "assert_models_agree"):
        return getattr(importlib.import_module("firstfault.compare"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
