"""Experiments that the rules ask an adapter for, and what came of them."""

from dataclasses import dataclass
from enum import Enum

from firstfault.findings import Edit

Operand = int | str  # A place among the arguments as they are written, or a keyword.


@dataclass(frozen=True)
class Clamp:
    operand: Operand
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class AddEpsilon:
    operand: Operand
    epsilon: float


@dataclass(frozen=True)
class PassArgument:
    name: str
    value: bool | int


@dataclass(frozen=True)
class AverageSafely:
    """A sum over a count of at least 1, in place of a mean."""

    ignore_index: int | None = None


@dataclass(frozen=True)
class UnmaskEmptyRows:
    """Let attention see a sequence that is all padding."""


@dataclass(frozen=True)
class SpreadDiagonal:
    """Add `gap`, twice that, and so on along the diagonal, to part equal eigenvalues."""

    gap: float


@dataclass(frozen=True)
class WidenOperation:
    dtype: str


@dataclass(frozen=True)
class WidenModule:
    levels_up: int  # From the module in which the fault began.


@dataclass(frozen=True)
class ClipError:
    threshold: float

    def summary(self, subject: str) -> str:
        return f"clamp the gradient of {subject} to ±{self.threshold:g} (error clipping)"

    @property
    def template(self) -> str:
        """For the result of an expression."""
        return f"clip_gradient({{call}}, {self.threshold:g})"

    @property
    def call(self) -> str:
        """For a module."""
        return f"firstfault.clip_error({{}}, {self.threshold:g})"


@dataclass(frozen=True)
class ClipNorm:
    limit: float

    @property
    def summary(self) -> str:
        return f"clip the gradient norm to {self.limit:g}"


@dataclass(frozen=True)
class SetOption:
    """Of the optimizer."""

    name: str
    value: float | str


@dataclass(frozen=True)
class LowerRate:
    divisor: int


@dataclass(frozen=True)
class Initialise:
    bound: float


@dataclass(frozen=True)
class DropSamples:
    """Those that hold a non-finite value, one that is larger than `limit`, or `marker`."""

    limit: float | None = None
    marker: float | None = None


@dataclass(frozen=True)
class UseLogSoftmax:
    """In place of `log`."""

    dim: int


@dataclass(frozen=True)
class Truncate:
    length: int
    to: int


@dataclass(frozen=True)
class ZeroIndices:
    """Pass zeros for the model's argument that holds the bad index."""


@dataclass(frozen=True)
class GrowTable:
    rows: int
    is_least: bool = True  # Taken from the ids at hand, and not from a vocabulary's size.


class IndexChange(Enum):
    SUBTRACT_ONE = "subtract 1"
    CLAMP = "clamp to the last"
    MARKER_TO_ZERO = "replace the marker with 0"


CandidateFix = (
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


@dataclass(frozen=True)
class Plan:
    # Each ladder is one idea at growing strengths; it is climbed until a rung works.
    ladders: tuple[tuple[CandidateFix, ...], ...] = ()
    # A fix would treat the symptom, so the finding's own advice stays beside it.
    keeps_advice: bool = False


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class Trial:
    candidate: CandidateFix
    summary: str  # An order in lower case, with the user's names.
    edits: tuple[Edit, ...]
    result: Result
    usual_norm: float | None = None  # Of the gradient, in recent updates.
    usual_loss: float | None = None
    change: float | None = None  # Relative, to the loss and gradients of an earlier, healthy batch.
    from_step: int | None = None  # Whose weights a run of several updates began with.
