"""What `Checkpoints`, which knows when to save, asks of the part that knows what and how."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from firstfault.storage.checkpoint_folder import CheckpointFolder
from firstfault.training.history import History
from firstfault.watched.process import raised_by_signal_handler


class Unsavable(Exception):
    """Its message says why, to the user."""


@dataclass
class Holdings:
    """What a writer has found to save. It adds the things themselves, in a subclass."""

    histories: list[History]
    newest: int  # As `Writer.newest` was then.
    has_followers: bool  # Schedules or averages, which the program moves after an update.
    keeps_its_place: bool  # A library runs the loop, and knows where to resume it.


class Scope(Enum):
    """What to write. The rest stays as it is in the entry that is replaced."""

    WHOLE = auto()
    UPDATE = auto()  # All that is complete just after an update.
    FOLLOWERS = auto()  # What has followed that update since.
    AFTERMATH = auto()  # All but the weights, which have changed since the training ended.


class Request(NamedTuple):
    name: str
    updates: int
    epochs: int | None
    attempt: int
    replacing: str | None = None  # An earlier entry of the same checkpoint.
    scope: Scope = Scope.WHOLE
    random: Any = None  # The random state to store, if not the present one.
    in_step: bool = False  # Every rank is here.


class Written(NamedTuple):
    entry: str
    left_out: list[str]
    lines_to_load: list[str]


class Writer(Protocol):
    """The program must see nothing of these calls. The defaults suit a single process."""

    name: str  # Of the framework.

    def take(self) -> Holdings: ...

    def newest(self) -> int:
        """The largest `History.created_as`. It grows when another training is set up."""

    def has_nan(self, holdings: Any) -> bool: ...

    def checksums(self, holdings: Any) -> object:
        """Of the trained weights; None if they cannot be had."""

    def random_state(self, holdings: Any) -> Any: ...

    def write(self, holdings: Any, folder: CheckpointFolder, request: Request) -> Written | None:
        """None on a rank that does not lead."""

    def wait_for_device(self) -> None:
        """Judge every update whose figures are still on their way."""
        return

    def leads(self) -> bool:
        return True

    def is_sharded(self) -> bool:
        """If so, every rank must take part in writing the weights."""
        return False


def reason(error: Exception) -> str:
    if raised_by_signal_handler(error.__traceback__):
        raise error
    problem = getattr(error, "strerror", None)
    return str(problem or (error if type(error) is Unsavable else type(error).__name__))
