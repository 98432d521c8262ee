"""One message, and the pieces of its pattern."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

N = r"(\d{1,20})"
SHAPE = r"(?:torch\.Size\()?([\[(][-\d, *]{0,200}[\])])\)?"


class Entry(NamedTuple):
    rule: str
    pattern: str
    title: str  # This and the next two are formatted with the pattern's groups.
    meaning: str
    advice: str | Callable[..., str]
