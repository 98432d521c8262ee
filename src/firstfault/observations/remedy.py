"""Experiments that the rules ask an adapter for, and what came of them."""

from enum import Enum

from firstfault.findings import Edit
from firstfault.observations.declaring import plain_data

Operand = int | str  # A place among the arguments as they are written, or a keyword.


@plain_data(frozen=True)
class Clamp:
    operand: Operand
    low: float | None = None
    high: float | None = None


@plain_data(frozen=True)
class AddEpsilon:
    operand: Operand
    epsilon: float


@plain_data(frozen=True)
class PassArgument:
    name: str
    value: bool | int


@plain_data(frozen=True)
class AverageSafely:
    """A sum over a count of at least 1, in place of a mean."""

    ignore_index: int | None = None


@plain_data(frozen=True)
class UnmaskEmptyRows:
    """Let attention see a sequence that is all padding."""


@plain_data(frozen=True)
class SpreadDiagonal:
    """Add `gap`, twice that, and so on along the diagonal, to part equal eigenvalues."""

    gap: float


@plain_data(frozen=True)
class WidenOperation:
    dtype: str


@plain_data(frozen=True)
class WidenModule:
    levels_up: int  # From the module in which the fault was born.


@plain_data(frozen=True)
class ClipError:
    threshold: float


@plain_data(frozen=True)
class ClipNorm:
    limit: float


@plain_data(frozen=True)
class SetOption:
    """Of the optimizer."""

    name: str
    value: float | str


@plain_data(frozen=True)
class LowerRate:
    divisor: int


@plain_data(frozen=True)
class Initialise:
    bound: float


@plain_data(frozen=True)
class DropSamples:
    """Those that hold a non-finite value, one that is larger than `limit`, or `marker`."""

    limit: float | None = None
    marker: float | None = None


@plain_data(frozen=True)
class UseLogSoftmax:
    """In place of `log`."""

    dim: int


@plain_data(frozen=True)
class Truncate:
    length: int
    to: int


@plain_data(frozen=True)
class ZeroIndices:
    """Pass zeros for the model's argument that holds the bad index."""


@plain_data(frozen=True)
class GrowTable:
    rows: int
    is_least: bool = True  # Taken from the ids at hand, and not from a vocabulary's size.


class IndexChange(Enum):
    SUBTRACT_ONE = "subtract 1"
    CLAMP = "clamp to the last"
    MARKER_TO_ZERO = "replace the marker with 0"


Remedy = (
    Clamp
    | AddEpsilon
    | PassArgument
    | AverageSafely
    | UnmaskEmptyRows
    | SpreadDiagonal
    | WidenOperation
    | WidenModule
    | ClipError
    | ClipNorm
    | SetOption
    | LowerRate
    | Initialise
    | DropSamples
    | UseLogSoftmax
    | Truncate
    | ZeroIndices
    | GrowTable
    | IndexChange
)


@plain_data(frozen=True)
class Plan:
    # Each ladder is one idea at growing strengths; it is climbed until a rung cures.
    ladders: tuple[tuple[Remedy, ...], ...] = ()
    # A cure would treat the symptom, so the finding's own advice stays beside it.
    keeps_advice: bool = False


@plain_data(frozen=True, kw_only=True)
class Result:
    """Of one replay."""

    error: str | None = None
    spoiled: str | None = None  # What was not finite: "loss", "gradient", "result" or "weights".
    loss: float | None = None
    gradient_norm: float | None = None
    first_loss: float | None = None  # These two are for a run of several updates.
    updates: int | None = None

    @property
    def is_clean(self) -> bool:
        return self.error is None and self.spoiled is None


@plain_data(frozen=True, kw_only=True)
class Trial:
    remedy: Remedy
    summary: str  # An order in lower case, with the user's names.
    edits: tuple[Edit, ...]
    result: Result
    usual_norm: float | None = None  # Of the gradient, in recent updates.
    usual_loss: float | None = None
    change: float | None = None  # Relative, to the loss and gradients of an earlier, healthy batch.
    from_step: int | None = None  # Whose weights a run of several updates began with.
