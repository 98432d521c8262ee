"""Keep the warnings that our own work causes from the program's output."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """`catch_warnings` would do, but it makes every warning that was shown once show again."""
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, quiet := ("ignore", None, category, None, 0))
    try:
        yield
    finally:
        filters.remove(quiet)
