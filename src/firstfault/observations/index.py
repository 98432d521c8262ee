"""An index that lies outside its table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from firstfault.findings import Location
from firstfault.observations.common import Maker, Sample, Shape
from firstfault.observations.dialect import TORCH, Dialect

NO_LIMIT = 10**11  # A `model_max_length` above this is a sentinel, not a length.


class Use(Enum):
    EMBEDDING = "embedding"
    CLASS = "class"
    OTHER = "other"


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """A tokenizer that was alive in the program."""

    size: int
    max_length: int | None
    token: str | None  # The text of the bad index.
    special_tokens: int | None  # Added to a single sequence.


@dataclass(frozen=True, kw_only=True)
class Sentinel:
    """A variable of the user's that holds a "no limit" length."""

    name: str
    value: int
    location: Location | None


@dataclass(frozen=True, kw_only=True)
class BadIndex:
    step: int
    op: str
    use: Use
    value: int
    size: int
    element: Shape = ()
    shape: Shape = ()
    count: int = 1
    low: int | None = None  # Of the indices that are not ignored.
    high: int | None = None
    counted: int = 0
    dim: int | None = None
    sliced: bool = False  # The index is a slice, which was cut short in silence.
    ignore_index: int | None = None
    table: str | None = None
    table_shape: Shape = ()
    table_created_at: Location | None = None
    twin_table: str | None = None  # An embedding of the same size in the same module.
    argument: str | None = None  # The model's argument that held the index.
    counts_from: int | None = None  # Set where the indices count 1 by 1 along a sequence.
    first_position: int = 0  # The row after the table's padding row, if it has one.
    module: str | None = None
    location: Location | None = None
    callers: tuple[Location, ...] = ()
    library_line: str | None = None
    maker: Maker | None = None
    sample: Sample | None = None
    population: tuple[int, int, int] | None = None  # Low, high and count, beyond this batch.
    is_whole: bool = False  # The population is all the data that the batch was taken from.
    distinct: int = 0  # Values in the batch.
    is_masked: bool = False  # The step compares a tensor with `value`, or has a loss ignore it.
    has_sibling: bool = False  # A layer has as many outputs as the table has rows.
    config: Mapping[str, int] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    sentinel: Sentinel | None = None
    cast_from_nonfinite: bool = False
    reproduced: bool = True
    dialect: Dialect = TORCH


@dataclass(frozen=True, kw_only=True)
class SentinelUse:
    """An exception that a "no limit" length caused before any lookup was made."""

    step: int
    sentinel: Sentinel
    error: str
    location: Location | None
    tokenizer: Tokenizer | None
    config: Mapping[str, int] = field(default_factory=dict)
