"""Checksums that are equal, in any process, for equal bits."""

from __future__ import annotations

import random
import struct
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

PYTHON, NUMPY = "random", "np.random"
_MASK = 2**32 - 1


def of_numbers(numbers: Sequence[float]) -> int:
    return zlib.crc32(struct.pack(f"{len(numbers)}d", *numbers))


def of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"))


def in_any_order(checksums: Iterable[int]) -> int:
    return sum(checksums) & _MASK


def host_generators() -> dict[str, Any]:
    """Python's and NumPy's global ones."""
    found = {PYTHON: random, NUMPY: sys.modules.get("numpy.random")}
    return {name: one for name, one in found.items() if one and hasattr(one, "random")}


def of_host_generator(generator: Any) -> int:
    """One of Python's or NumPy's, global or not."""
    if hasattr(generator, "getstate"):
        return hash(generator.getstate()[1]) & _MASK  # Integers hash alike in every process.
    is_legacy = hasattr(generator, "get_state")
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    parts = state["state"].values()
    return in_any_order(
        zlib.crc32(part) if hasattr(part, "shape") else of_text(str(part)) for part in parts
    )
