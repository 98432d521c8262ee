"""A root-cause debugger for deep learning.

PYTEST_DONT_REWRITE: a watched pytest finds this package imported already, and would warn of it.
"""

from __future__ import annotations

import importlib
from typing import Any

from firstfault._version import __version__ as __version__
from firstfault.api import clip_error, drop_bad_samples, restore, run_in_float32
from firstfault.errors import FaultError
from firstfault.inline import watch

__all__ = ["FaultError", "clip_error", "drop_bad_samples", "restore", "run_in_float32", "watch"]


def __getattr__(name: str) -> Any:
    """Every watched process imports this package, and must not pay for `compare`."""
    if name in ("compare_models", "assert_models_agree"):
        return getattr(importlib.import_module("firstfault.compare"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
