"""What an adapter makes of a non-finite value."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from firstfault.findings import Finding
from firstfault.observations.common import Sample


class Symptom(Enum):
    """What is not finite."""

    GRADIENTS = auto()
    WEIGHTS = auto()  # After an update whose gradients were finite.
    BUFFERS = auto()
    VALUE = auto()  # A loss, or another result.
    LAST_RESULT = auto()  # One on which the program gave up.


class Repair(NamedTuple):
    """A proved fix that can be put on in flight."""

    summary: str
    lasts: bool  # It protects later steps too.
    is_setting: bool  # Of the optimizer, so the gradients can stay as they are.
    how: Any  # For the adapter.


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    matters: bool = True  # False for a value that was meant, or that no model had a part in.
    origin: object = None  # Equal for values that have one cause.
    explains: tuple[object, ...] = ()  # Other origins that it accounts for.
    repair: Repair | None = None  # Only under --on-fault repair.
    # The rest is for ranks, to agree on whose fault it is.
    certainty: int = 0  # 2: made in this step or its data; 1: bad as it entered; 0: not found.
    replays_clean: bool = False
    sample: Sample | None = None
    samples: tuple[int | str, ...] = ()
