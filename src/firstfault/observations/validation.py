"""Evaluations whose score does not say what it seems to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from firstfault.findings import Location
from firstfault.observations.learning import Reordering
from firstfault.observations.tuning import Place


class Spread(NamedTuple):
    """Of some inputs, or of one of their channels."""

    mean: float
    std: float
    low: float
    high: float


class Comparison(NamedTuple):
    """A score on the same samples, as the program ran and with one thing changed."""

    measure: str  # "accuracy", "loss" or "squared error"
    before: float
    after: float
    samples: int
    is_better: bool  # By more than chance would give.


@dataclass(frozen=True, kw_only=True)
class OtherInputs:
    step: int
    model: str
    training: Spread
    evaluation: Spread
    channel: int | None  # That the two spreads are of, where the channels differ one by one.
    is_reversed: bool  # The channels are in the other order.
    scores: Comparison
    is_stored_alike: bool  # The two data sets hold like values, so their code makes the difference.
    columns: tuple[Sequence[str], Sequence[str]] | None = None  # As trained, and as evaluated.
    has_other_evaluation: bool = False  # Of held-out inputs that are like the training's.
    places: tuple[Place, ...] = ()


class Renaming(NamedTuple):
    moves: tuple[tuple[int, int], ...]  # A label, and the class that its samples get.
    before: float  # The accuracy.
    after: float
    samples: int


@dataclass(frozen=True, kw_only=True)
class OtherClasses:
    step: int
    model: str
    renaming: Renaming
    numbered_at: tuple[Location, ...]  # Where the evaluation numbers its classes by itself.
    places: tuple[Place, ...]
    is_stored: bool  # Its inputs come from a loader, and not from an attack on the model.
    has_other_evaluation: bool = False  # On which the model does well.


@dataclass(frozen=True, kw_only=True)
class Unpaired:
    """The model has learnt its training set, and nothing that holds for other samples."""

    step: int
    samples: int
    accuracy: float
    chance: float
    loss: float  # Of training.
    reorderings: tuple[Reordering, ...]
    scored_at: Location | None


class Overlap(NamedTuple):
    shared: int
    evaluated: int
    trained: int
    repeated: int  # Training samples that have a copy in the training set.
    distinct: int  # In the training set.
    variety: str  # "indices", "continuous", "rich" or "small": how likely chance copies are.
    first: tuple[int, int]  # The place of one such sample in each set: evaluated, trained.


class SplitScore(NamedTuple):
    """One evaluation's score, on the samples that training has seen and on the others."""

    measure: str
    whole: float
    shared: float | None
    honest: float | None
    samples: int
    step: int
    is_flattering: bool  # The shared samples score better by more than chance would give.


@dataclass(frozen=True, kw_only=True)
class SharedSamples:
    step: int
    model: str
    overlap: Overlap
    name: str | None  # The user's variable, if it calls the evaluated data held out.
    copying: str = ""  # Whether the source has samples "repeated" or "joined" before the split.
    score: SplitScore | None = None
    places: tuple[Place, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RandomEvaluation:
    step: int
    model: str
    op: str
    module: str | None
    kind: str  # "attention", "function", "stray layer", "mask" or "noise"
    scores: Comparison
    places: tuple[Place, ...] = ()
