"""A native error, as its text gives it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from firstfault.observations.package import Failure


class Topic(Enum):
    """What on a machine could confirm the cause."""

    AES = auto()
    CPU = auto()
    DEVICE = auto()
    LIBRARY = auto()
    STATIC_TLS = auto()
    THREADING = auto()  # MKL's.
    PACKAGE = auto()
    IMPORT = auto()  # The message is not known; only that an import failed.
    NUMPY_1 = auto()
    NUMPY_NEWER = auto()
    SHARED_MEMORY = auto()
    OPEN_FILES = auto()
    LOCKED_MEMORY = auto()


LIMITS = (Topic.SHARED_MEMORY, Topic.OPEN_FILES, Topic.LOCKED_MEMORY)


@dataclass(frozen=True, kw_only=True)
class Symptom:
    source: str  # Such as `MKL` or `the loader`.
    title: str
    meaning: str
    advice: str
    topic: Topic | None = None
    code: str | None = None  # The vendor's name for it.
    number: int | None = None
    missing: str | None = None  # A library that the loader did not find.
    clue: str | None = None  # The library, symbol or version that a matching fault would name.
    file: str | None = None  # The file that was being loaded.
    rule: str = "library/vendor-error"  # Of the finding that only decodes it.
    failure: Failure | None = None  # The exception that it came with.
    is_harmless: bool = False  # Healthy programs print it.
    is_survived: bool = False  # The program went on, and ended with something else.
