"""Labels that equal part of the input, and what an experiment on that part showed."""

from dataclasses import dataclass

from firstfault.findings import Location


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The input elements that equal their labels were changed, a few at a time."""

    tried: int
    depends: int  # Predictions for those labels that changed.
    follows: int = 0  # And became the new token.
    sees_later: bool = False  # Predictions at earlier positions changed too.
    sees_earlier: bool = False
    bottleneck: bool = False  # The sequence is squeezed into one vector on the way.
    loss: float | None = None
    honest_loss: float | None = None  # With the labels masked or shuffled out of the input.


@dataclass(frozen=True, kw_only=True)
class VisibleTokens:
    step: int
    model: str
    argument: str | None
    offset: int  # The label of position t is the input at t + offset.
    scored: int
    matching: int
    selective: bool  # Only scattered positions are scored.
    masked_model: bool  # By its class, or by how it was trained earlier in this run.
    training: bool
    probe: Probe
    called_at: Location | None
    scored_at: Location | None
    mixed_at: Location | None = None
    probed_at: int | None = None  # A later step, at which the experiment was repeated.


@dataclass(frozen=True, kw_only=True)
class VisibleFeature:
    step: int
    model: str
    element: tuple[int, ...]  # Within one sample of the input.
    features: int
    rows: int
    identical: bool
    shift: int | None  # Set where the whole target is the input, this many elements on.
    probe: Probe
    called_at: Location | None
    scored_at: Location | None
    probed_at: int | None = None
