"""A root-cause debugger for deep learning.

PYTEST_DONT_REWRITE: a watched pytest finds this package imported already, and would warn of it.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from firstfault.api import clip_error, drop_bad_samples, restore, run_in_float32
from firstfault.errors import FaultError

if TYPE_CHECKING:
    from firstfault.inline.session import Session

__all__ = ["FaultError", "clip_error", "drop_bad_samples", "restore", "run_in_float32", "watch"]
__version__ = "0.1.0"


def watch(
    *,
    on_fault: str = "continue",
    ignore: str | Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    deep_from: int | None = None,
    show: bool = True,
) -> Session:
    """Watch a `with` block as `firstfault run` watches a program, and undo it all on exit.

    With `on_fault="stop"`, an update that would ruin the weights raises `FaultError`; "skip" and
    "repair" deal with it. `out` is a folder for the report; without it nothing is written.
    """
    session: type[Session] = importlib.import_module("firstfault.inline.session").Session
    return session(on_fault=on_fault, ignore=ignore, out=out, deep_from=deep_from, show=show)


def __getattr__(name: str) -> Any:
    """Every watched process imports this package, and must not pay for `compare`."""
    if name in ("compare_models", "assert_models_agree"):
        return getattr(importlib.import_module("firstfault.compare"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
