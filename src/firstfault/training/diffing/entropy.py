"""Notice when Python or NumPy seeds a generator from the system, and not from the program."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from firstfault.watched import sites


def listen(on_entropy: Callable[[], None]) -> None:
    def hear(owner: Any, name: str, is_unseeded: Callable[..., bool]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def heard(*args: Any, **kwargs: Any) -> Any:
            if is_unseeded(*args, **kwargs) and _is_for_the_program(sys._getframe(1)):
                on_entropy()
            return original(*args, **kwargs)

        setattr(owner, name, heard)

    hear(random, "_urandom", lambda *_: True)  # NumPy comes here through `secrets`.
    hear(random.Random, "seed", lambda _, a=None, version=2: a is None)


def _is_for_the_program(frame: FrameType) -> bool:
    """Not for an import, nor for a temporary file's name or the like."""
    for each in sites.frames_from(frame):
        module = str(each.f_globals.get("__name__")).partition(".")[0]
        if sites.is_users(each):
            return True
        if module in sys.stdlib_module_names and module not in ("random", "secrets", "contextlib"):
            return False
    return False
