"""What the program asked for, beside what happened to the tensors."""

from dataclasses import dataclass
from enum import Enum, auto

from firstfault.findings import Location
from firstfault.observations.common import Maker
from firstfault.observations.dialect import TORCH, Dialect


@dataclass(frozen=True, kw_only=True)
class UsedUp:
    """A one-shot iterator over parameters that has nothing left."""

    name: str | None
    made_at: Location | None = None
    consumed_at: Location | None = None  # By an optimizer's constructor.


class ClipOrder(Enum):
    IN_PLACE = auto()  # After the last backward, and before the update.
    NO_PARAMETERS = auto()
    BEFORE_BACKWARD = auto()
    BETWEEN_PASSES = auto()
    AFTER_UPDATE = auto()
    OTHER_PARAMETERS = auto()
    RESULT_DROPPED = auto()  # Clamped out of place.
    UNREAD = auto()  # A clipping object, stored where the optimizer does not look.
    UNUSED = auto()  # One that no optimizer was given.
    IGNORED = auto()  # One that the optimizer takes, and never calls.
    LIST_DROPPED = auto()  # One that was called by hand, and returned new gradients.


@dataclass(frozen=True, kw_only=True)
class ClippedUpdate:
    """An update whose gradients the program asked to clip."""

    step: int
    function: str
    order: ClipOrder
    by_value: bool
    limit: float
    used: float  # The norm, or the largest value, as the optimizer read the gradients.
    rescaled: float | None = None  # A factor that every gradient was multiplied by, after the clip.
    unscaled: bool = False  # By a GradScaler.
    clip_call: Location | None
    update_call: Location | None
    backward_call: Location | None = None
    iterator: UsedUp | None = None
    empty_penalty_at: Location | None = None  # A term of the loss, over the same iterator.
    place: str | None = None  # Where a clipping object is stored, or the optimizer that ignores it.
    stored_at: Location | None = None
    created_at: Location | None = None  # Of the optimizer.
    may_be_optional: bool = False  # The program mentions the object, as in a switch that is off.


@dataclass(frozen=True, kw_only=True)
class UnusedDecay:
    optimizer: str
    value: float
    group: int
    key: str  # "weight_decay" itself where the group is empty.
    applied: float
    parameters: int
    created_at: Location | None
    set_at: Location | None = None


class DecayLoss(Enum):
    UNREAD = auto()  # Stored as an attribute, after the optimizer was built.
    IGNORED = auto()  # The optimizer takes the argument, and never applies it.
    NONE_ACCEPTED = auto()  # By a filter of parameters.
    BIASES_ACCEPTED = auto()  # By a filter that rejects their attribute paths.


@dataclass(frozen=True, kw_only=True)
class LostDecay:
    """Weight decay that does not go where it was sent."""

    step: int
    optimizer: str
    value: float
    loss: DecayLoss
    setting: str
    parameters: int  # Those concerned.
    example: tuple[str, str] | None = None  # What the filter was asked, and that parameter's path.
    set_at: Location | None = None
    created_at: Location | None


@dataclass(frozen=True, kw_only=True)
class UnreadSetting:
    """A key of a parameter group that resembles one which the optimizer reads."""

    step: int
    optimizer: str
    group: int
    key: str
    value: str
    meant: tuple[str, ...]
    applied: str
    set_at: Location | None
    created_at: Location | None


class Cut(Enum):
    """How a value lost its gradient."""

    DETACHED = auto()
    NO_GRAD = auto()
    LEFT_TORCH = auto()  # Through a Python number, NumPy or a new tensor.
    DISCRETE = auto()
    FLAT = auto()  # The derivative is 0.
    CHECKPOINT = auto()
    CUSTOM_FUNCTION = auto()
    NO_CREATE_GRAPH = auto()
    RESULT_DROPPED = auto()


@dataclass(frozen=True, kw_only=True)
class Break:
    cut: Cut
    maker: Maker
    module: str | None = None


@dataclass(frozen=True, kw_only=True)
class DeadTerm:
    """A term of the loss that reaches no parameter."""

    step: int
    added_at: Location | None
    backward_at: Location | None
    cause: Break | None = None
    of_weights: bool = False
    iterator: UsedUp | None = None
    iterated_at: Location | None = None
    number: float | None = None  # Where the term is a Python number.


@dataclass(frozen=True, kw_only=True)
class MissingGradients:
    step: int
    updates: int  # That were examined.
    missing: tuple[str, ...]
    trainable: int
    cause: Break | None = None
    called_backward: bool = True
    loss_is_cut: bool = False  # Backward reached no parameter at all.
    singled_out: bool = False  # They have a group of their own, or frozen neighbours.
    all_zero: bool = False
    loss_is_zero: bool = False
    backward_at: Location | None = None
    update_at: Location | None = None
    created_at: Location | None = None
    dialect: Dialect = TORCH


class Neglect(Enum):
    """Why parameters that get gradients are in no optimizer."""

    CREATED_LATER = auto()
    UNFROZEN_LATER = auto()
    UNREGISTERED = auto()
    OWN_FROZEN = auto()  # Every parameter of the optimizer is frozen.
    OTHER_MODEL = auto()  # The optimizer's get no gradient, and no module holds both kinds.
    OTHER_PART = auto()  # The optimizer's are in the same model, and get no gradient.
    LEFT_OUT = auto()  # And they still have their initial values.
    UNKNOWN = auto()


@dataclass(frozen=True, kw_only=True)
class OrphanedParameters:
    step: int
    updates: int
    names: tuple[str, ...]
    elements: int
    neglect: Neglect
    holder: str | None  # The model that calls an unregistered layer.
    held: tuple[str, ...] = ()  # What the optimizer has in their place.
    event_at: Location | None  # Where they were created or unfrozen.
    created_at: Location | None  # Of the optimizer.
    dialect: Dialect = TORCH


@dataclass(frozen=True, kw_only=True)
class StuckParameters:
    step: int
    updates: int
    names: tuple[str, ...]  # Those of which no sampled element moved.
    trainable: int
    share: float  # Of the sampled elements that had gradients.
    dtype: str
    typical: float  # The magnitude of a stuck element,
    spacing: float  # and the distance to its nearest neighbour in that type.
    nudge: float  # About how far one update tries to move it.
    rate: float | None
    cast_at: Location | None
    created_at: Location | None
    update_at: Location | None


@dataclass(frozen=True, kw_only=True)
class NeverStepped:
    optimizer: str
    passes: int
    created_at: Location | None
    backward_at: Location | None


@dataclass(frozen=True, kw_only=True)
class DiscardedGradients:
    step: int
    updates: int
    discarded: int
    passes: int
    cleared_at: Location | None
    backward_at: Location | None
    update_at: Location | None
    dialect: Dialect = TORCH


@dataclass(frozen=True, kw_only=True)
class ScheduleRun:
    """A learning-rate schedule's life so far. Counts start where it was created."""

    kind: str
    steps: int
    updates: int
    batches: int  # Backward passes.
    epochs: frozenset[int] = frozenset()  # Passes over each training loader.
    batches_per_epoch: int | None = None
    finished: bool = False
    rate: float
    highest: float
    target: float  # The rate that it was set up to reach.
    horizon: int | None = None  # The step at which it has run its course.
    warm_up: int | None = None
    per_batch: bool = False  # It was told the number of batches in an epoch.
    decays: bool = False  # By a fixed rule that only goes down.
    rate_changed: bool = False
    tenth_since: int | None = None  # The update since which the rate has stayed that low,
    collapsed_since: int | None = None  # and the same for a ten-thousandth.
    created_at: Location | None = None
    stepped_at: Location | None = None
    update_at: Location | None = None
    dialect: Dialect = TORCH


@dataclass(frozen=True, kw_only=True)
class MisdirectedSchedule:
    kind: str
    steps: int
    updates: int  # Of the optimizer that it does not drive.
    rate: float | None
    doubled: bool  # Its optimizer is at work, under a second schedule of this kind.
    created_at: Location | None
    driven_at: Location | None
    working_at: Location | None


@dataclass(frozen=True, kw_only=True)
class UnattachedSchedule:
    """A schedule that moves on, beside an optimizer that stays at its first value."""

    kind: str
    steps: int
    updates: int
    rate: float
    scheduled: float
    created_at: Location | None
    stepped_at: Location | None
    working_at: Location | None


@dataclass(frozen=True, kw_only=True)
class MultipliedRate:
    """A group's rate, in a framework where that is a factor on the optimizer's."""

    step: int
    group: int
    factor: float
    largest_factor: float  # Of all groups.
    base: float
    set_at: Location | None
    created_at: Location | None


@dataclass(frozen=True, kw_only=True)
class UnreadRate:
    """A learning rate that was stored where the optimizer does not look."""

    step: int
    place: str
    value: float
    rate: float
    created_at: Location | None
    set_at: Location | None = None
    dialect: Dialect = TORCH


@dataclass(frozen=True, kw_only=True)
class CheckpointLoad:
    function: str
    model: str
    location: Location | None
    parameters: int
    loaded: int
    entries: int
    renamed: tuple[tuple[str, str], ...] = ()  # A key of the checkpoint, and the model's for it.
    unexpected: str | None = None
    missing: str | None = None
    own_tensors: bool = False
    reinitialised: int = 0
    matrices: int = 0
    overwritten_by: Maker | None = None
    overwritten_from: Location | None = None
    replaced_at: Location | None = None  # The loaded model is gone, and a fresh one runs here.
