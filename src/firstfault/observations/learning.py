"""A model that does not learn, or whose loss jumps, and what was tried on a copy of it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from firstfault.findings import Location
from firstfault.observations.common import Maker, Sample
from firstfault.observations.data import Link
from firstfault.observations.dialect import Dialect

LABELS = re.compile(r"(^|_)(ys?|labels?|targets?|class(es)?|masks?)(_|$)", re.IGNORECASE)


class IdleLayer(NamedTuple):
    """Units that give the same result for every input."""

    module: str | None
    op: str
    share: float
    first_share: float  # With the first weights.
    update: int | None = None  # By which half of those had gone so.


@dataclass(frozen=True, kw_only=True)
class Stuck:
    """The symptom. Its figures are of the same batches."""

    step: int
    figure: float
    chance: float
    same_answer: float | None  # The share of samples that get the commonest class.
    idle: IdleLayer | None
    loss_at: Location | None
    created_at: Location | None  # The optimizer.


class Trial(NamedTuple):
    """Two copies: one trained as the program was, and one with the fix."""

    updates: int
    control: float
    changed: float
    chance: float


@dataclass(frozen=True, kw_only=True)
class BadRate:
    stuck: Stuck
    optimizer: str
    rate: float  # The highest that took effect.
    given: float  # To the optimizer.
    better: float
    moved: float  # The weights, as a share of their size.
    trial: Trial
    trail: tuple[Link, ...]
    scheduled_at: Location | None
    factor_at: Location | None  # In the schedule's function.


@dataclass(frozen=True, kw_only=True)
class Field:
    """One tensor of the batch."""

    name: str | None
    is_target: bool
    trail: tuple[Link, ...]  # From its use, back to where it is made.
    used_at: Location | None


@dataclass(frozen=True, kw_only=True)
class RawInputs:
    stuck: Stuck
    field: Field
    module: str | None
    low: float
    high: float
    column: int | None  # The widest, of a table.
    trial: Trial


@dataclass(frozen=True, kw_only=True)
class BadStart:
    stuck: Stuck
    names: tuple[str, ...]
    mean: float
    spread: float
    usual_spread: float
    written: Maker | None
    trial: Trial


@dataclass(frozen=True, kw_only=True)
class ZeroStart:
    step: int
    names: tuple[str, ...]
    written: tuple[Maker, ...]
    gradient: float  # With random values in them.
    used_at: Location | None


@dataclass(frozen=True, kw_only=True)
class Unreachable:
    step: int
    last: Maker
    built_at: Location | None  # Of a module such as `nn.Sigmoid()`.
    bounds: tuple[float, float]
    targets: tuple[float, float] | None  # None for classes.
    outside: float
    floor: float
    figure: float
    without: float | None  # What a copy reached without that operation.
    loss_at: Location | None
    field: Field | None


class Reordering(NamedTuple):
    link: Link
    name: str
    partner: str
    sign: str = ""  # What the names that were put in order show.
    is_random: bool = True

    @property
    def shuffles_labels(self) -> bool:
        return self.is_random and bool(LABELS.search(self.name.replace(" ", "_")))


class Parting(NamedTuple):
    """Two loaders, or lines that reorder one of the two."""

    loaders: tuple[Location | None, ...] = ()
    reorderings: tuple[Reordering, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.loaders or self.reorderings)

    @property
    def may_be_meant(self) -> bool:
        """Labels are shuffled on purpose, to see what a model can learn by heart."""
        return len(self.reorderings) == 1 and self.reorderings[0].shuffles_labels


@dataclass(frozen=True, kw_only=True)
class UnrelatedLabels:
    stuck: Stuck
    figure: float  # This and the next are of the same predictions.
    crossed: float
    is_of_a_copy: bool  # On samples that it had not seen.
    repeats: tuple[int, int]  # Inputs that came twice, and how many of them with another label.
    parting: Parting


@dataclass(frozen=True, kw_only=True)
class SortedBatches:
    step: int
    pure: int
    batches: int
    size: int
    classes: int
    figure: float
    accuracy: float
    mixed_accuracy: float
    trial: Trial
    loader_at: Location | None
    loop_at: Location | None
    field: Field


@dataclass(frozen=True, kw_only=True)
class BadBatch:
    step: int
    loss: float
    usual: float
    on_others: float  # The same weights, on earlier batches.
    without: float  # This batch, with another sample in that place.
    field: Field
    position: int
    element: tuple[int, ...]
    count: int  # Of such samples in the batch.
    value: float
    low: float
    high: float
    sample: Sample | None
    is_dropped: bool = False
    recovered_in: int | None = None
    level: float | None = None  # Of the latest updates.
    since: int = 0


@dataclass(frozen=True, kw_only=True)
class Restart:
    step: int
    optimizer: str
    usual: float
    peak: float
    before: float  # This and the next are of the same batches, with the weights of then and now.
    after: float
    rate: float
    earlier_rate: float | None
    is_new: bool  # The optimizer began with no state.
    loaded_at: Location | None
    created_at: Location | None
    scheduled_at: Location | None
    is_harmful: bool
    dialect: Dialect
    calm_rate: float | None = None
    calm: float | None = None  # What a copy scored at that rate.
    recovered_in: int | None = None
    level: float | None = None
    since: int = 0


@dataclass(frozen=True, kw_only=True)
class Divergence:
    first: float
    lowest: float
    last: float
    step: int | None  # From which it stayed high, if that is remembered.
    leap: tuple[int, float, float] | None  # The step at which the rate leapt, from and to.
    update_at: Location | None


@dataclass(frozen=True, kw_only=True)
class Spike:
    """As the curve shows it."""

    step: int
    usual: float
    peak: float
    leap: tuple[int, float, float] | None  # Of the rate, shortly before.
    update_at: Location | None
    recovered_in: int | None = None
    level: float | None = None
    since: int = 0


@dataclass(frozen=True, kw_only=True)
class Flat:
    step: int
    level: float
    chance: float
    optimizer: str
    rate: float | None
    change: float  # Of the weights' norm, as a share of it.
    growth: float | None  # Of that norm, if the first updates multiplied it.
    created_at: Location | None
    update_at: Location | None
