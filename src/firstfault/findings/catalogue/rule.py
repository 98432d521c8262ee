"""One entry of the catalogue."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Needs(Enum):
    """What must have been seen before a rule counts as passed."""

    PROCESS = auto()
    FRAMEWORK = auto()
    MODEL = auto()
    UPDATE = auto()
    AUDIT = auto()  # The rule's own check must have had something to look at.
    RANKS = auto()  # The launcher compares ranks.
    COMPARE = auto()  # `firstfault compare` checks it.
    DIFF = auto()  # `firstfault diff` checks it.
    DOCTOR = auto()  # `firstfault doctor` checks it.


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    needs: Needs
    summary: str
    details: str
    limits: str
    unseen: str = ""  # Why an audit had nothing to look at.
    faulty: str = ""
    fixed: str = ""
    form_of: str = ""  # Silencing that rule silences this one.
    language: str = "python"  # Of the two examples.

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]
