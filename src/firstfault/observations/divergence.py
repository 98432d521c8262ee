"""What a comparison of a reference with a candidate measured."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from firstfault.findings import Location
from firstfault.observations.common import Shape
from firstfault.observations.quantisation import Loss, Scheme


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How a candidate's tensor differs from the reference's."""

    nmse: float = 0.0  # Over the elements that are finite in both.
    largest: float = 0.0
    where: Shape = ()  # The first NaN or stray infinity, or else the largest error.
    expected: float = 0.0
    got: float = 0.0
    nans: int = 0  # In one tensor and not in the other.
    infinities: int = 0  # That differ in place or sign.
    size: int = 0
    problem: str | None = None  # Why the two could not be compared element by element.

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.infinities or self.problem)

    @property
    def error(self) -> float:
        """The error's norm as a share of the reference's."""
        return math.sqrt(self.nmse) if self.is_finite else math.inf


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    module: str | None = None
    module_type: str | None = None
    node: str | None = None  # Its name in a graph, or that of a stored tensor.
    location: Location | None = None
    inner: Location | None = None  # The library's line, if `location` is the call that leads to it.
    dtype: str = ""
    shape: Shape = ()
    ran_on: str = ""
    is_stored: bool = False  # A weight, a buffer or an input.
    constants: str = ""  # Its scalar arguments and attributes.

    @property
    def expression(self) -> object:
        """The same in two models that share their code."""
        place = self.inner or self.location
        columns = place and (place.column, place.end_column)  # A line may call one function twice.
        return self.name, place, columns, self.module_type, self.node


@dataclass(frozen=True)
class Measured:
    """One operation. A difference is None where the reference has no such tensor."""

    operation: Operation
    own: Difference | None
    inherited: Difference | None
    floor: float  # The relative error that one rounding can make.


@dataclass(frozen=True, kw_only=True)
class OutputChange:
    name: str  # Of the output that differs most.
    difference: Difference
    top_choices: tuple[int, int] | None = None  # How many changed, and of how many.
    transcripts: tuple[str, str] | None = None


class Remedy(str, Enum):
    """Those of `Proof.remedy` that a user can apply as they were tried."""

    POSITION_IDS = "given position ids"
    CAUSAL_FROM_THE_END = "masked from the last key back"
    PER_CHANNEL = "given a scale per channel"
    CALIBRATED = "calibrated on this input"
    LEFT_OUT = "left in float"
    ARGUMENT = "given this argument"


TAKEN = "taken from the reference"  # The remedy that proves a place.


@dataclass(frozen=True, kw_only=True)
class Proof:
    """A rerun with only the suspects changed."""

    remedy: str  # How they were changed: "in float32".
    suspects: tuple[Operation, ...]
    after: Difference
    calls_changed: int  # Those at which the change was seen to take effect.
    cured: bool
    code: tuple[str, ...] = ()  # Lines that cured it too.
    is_out_of_time: bool = False  # Fewer suspects might have done.


@dataclass(frozen=True, kw_only=True)
class Argument:
    """With this passed to one operation, the two sides agree."""

    name: str
    value: float
    operation: Operation
    is_in_reference: bool = False
    after: Difference


@dataclass(frozen=True, kw_only=True)
class Slice:
    """How a tensor was paired with one of another shape. A slice reads `[:, 3:10]`, or is empty."""

    shape: Shape  # The reference's.
    ours: str = ""
    theirs: str = ""
    found: tuple[str, str] | None = None  # The two slices that agree in place of those.
    positions: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # Its own and the right.
    leaks_from: str | None = None  # The result changes with what an operand has outside this.
    is_batch: bool = False  # The values that it reads there are in other rows of the first axis.
    picked: tuple[str, str] | None = None  # The slice of an operand that it is, and the right one.

    @property
    def is_explained(self) -> bool:
        return bool(self.found or self.positions or self.leaks_from or self.picked)


class Kind(str, Enum):
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    NONFINITE = "nonfinite"
    LOST_PRECISION = "lost-precision"
    OPERATION = "operation"
    WEIGHT = "weight"
    QUANTISATION = "quantisation"
    OVERWRITE = "overwrite"
    EXCEPTION = "exception"
    OUTPUT = "output"


@dataclass(frozen=True, kw_only=True)
class Fault:
    kind: Kind
    blamed: Measured | None = None
    position: int | None = None  # Among the comparison's operations.
    peak: float | None = None  # The largest magnitude in the reference's result.
    symptom: Measured | None = None  # Where the error grew, if that is elsewhere.
    error_before_symptom: float | None = None
    backward: bool = False
    counterpart: Operation | None = None  # In a reference that is written another way.
    candidate_steps: tuple[Operation, ...] = ()  # Since the last tensor that agreed.
    reference_steps: tuple[Operation, ...] = ()
    missing: tuple[Operation, ...] = ()  # Of the reference, that the candidate leaves out.
    lacked: tuple[Operation, ...] = ()  # Without these, the reference gives the candidate's result.
    extra: tuple[Operation, ...] = ()  # Without these, the candidate gives the reference's.
    argument: Argument | None = None
    sliced: Slice | None = None
    loss: Loss | None = None
    share: float | None = None  # What it adds to the sum that overflows, as a part of that.
    scale: float | None = None  # The result is the reference's times this.
    tensor: str | None = None  # The weight that is at issue, or what was overwritten.
    tensor_difference: Difference | None = None
    other_tensors: tuple[str, ...] = ()  # Weights that are wrong too.
    is_transposed: bool = False
    exception: str | None = None
    count: int = 1
    proof: Proof | None = None
    capsule: str | None = None


@dataclass(frozen=True, kw_only=True)
class Variation:
    """Two runs of one side on one input gave different outputs."""

    side: str
    difference: Difference
    operation: Operation | None = None  # The first that drew random numbers.
    given: str | None = None  # The input of a graph that changed; `difference` is then its own.
    is_program: bool = False  # A command, and no model.


@dataclass(frozen=True)
class Amplifier:
    """An operation of the reference, in a run with every result moved by one rounding."""

    operation: Operation
    before: float  # The error of its operands.
    after: float


@dataclass(frozen=True, kw_only=True)
class Ruling:
    """How far each side's output is from that of the reference in float64."""

    output: str
    reference: Difference
    candidate: Difference
    is_excused: bool = False  # The reference's own rounding explains the difference.
    amplifier: Amplifier | None = None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Of one input."""

    output: OutputChange
    limit: float  # An error at the output above this was looked into.
    operations: tuple[Measured, ...] = ()
    faults: tuple[Fault, ...] = ()
    variation: Variation | None = None
    ruling: Ruling | None = None
    scheme: Scheme | None = None  # The coarsest of a quantised candidate.
    strays: tuple[Operation, ...] = ()  # Of the reference, that ran where it should not have.
    versions: Mapping[str, str] = field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    checked: frozenset[str] = frozenset(
        ["output", "nondeterministic"]
    )  # Rules, without the family.
