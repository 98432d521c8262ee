"""Give an exception the traceback that it would have had without us."""

from __future__ import annotations

import functools
import sys
from types import TracebackType
from typing import Any

from firstfault.watched import sites


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    entries = sites.traceback_entries(traceback)
    kept: list[TracebackType] = []
    handed_over = 0  # The last frames: a function that sought a mode, and its handler.
    for entry in reversed(entries):
        code = entry.tb_frame.f_code
        is_ours = code.co_filename.startswith(sites.OURS) or sites.is_relay(code)
        if not is_ours:
            kept.append(entry)
        if code.co_name == "handle_torch_function":
            handed_over = 1 if is_ours else 2
            continue
        if is_ours and handed_over:
            del kept[-handed_over:]  # It found us, and we called it again.
        handed_over = 0
    if len(kept) == len(entries):
        return traceback
    trace = None
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def hide_from_formatting() -> None:
    """For exceptions that the program catches and prints or logs, as Optuna and Hydra do."""
    module: Any = sys.modules["traceback"]
    describe, extract = module.TracebackException.__init__, module.extract_tb

    @functools.wraps(describe)
    def init(self: Any, exc_type: Any, exc_value: Any, exc_traceback: Any, **options: Any) -> None:
        describe(self, exc_type, exc_value, _as_shown(exc_traceback), **options)

    @functools.wraps(extract)
    def extract_tb(tb: Any, limit: int | None = None) -> Any:
        return extract(_as_shown(tb), limit)

    module.TracebackException.__init__, module.extract_tb = init, extract_tb


def _as_shown(traceback: Any) -> Any:
    """One that we caught ourselves is about us, and is left whole."""
    if not isinstance(traceback, TracebackType):
        return traceback
    is_ours = traceback.tb_frame.f_code.co_filename.startswith(sites.OURS)
    return traceback if is_ours else without_our_frames(traceback)
