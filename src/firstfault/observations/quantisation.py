"""What quantising one layer cost, and why."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Scheme:
    weight_bits: float | None  # For float8, as many as round as coarsely.
    activation_bits: float | None = None
    is_static: bool = False  # The activations' scales were fixed by calibration.
    weight_type: str | None = None  # If it is no integer.


class Cause(str, Enum):
    SHARED_SCALE = "shared scale"
    OUTLIER = "outlier"
    CLIPPED = "clipped"
    WIDE_RANGE = "wide range"
    WRONG_WEIGHT = "wrong weight"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True, kw_only=True)
class Loss:
    scheme: Scheme
    error: float  # Of the whole result or of its median channel, whichever is larger.
    cause: Cause | None = None  # None if the scheme's ordinary rounding explains the error.
    tensor: str = ""  # "weight", "input" or "output".
    channels: tuple[int, ...] = ()  # Those that stretch the scale, largest first.
    peak: float = 0.0  # Their largest magnitude. For a wrong weight, its worst value.
    usual: float = 0.0  # The peak of the median channel. For a wrong weight, the right value.
    limits: tuple[float, float] = (0.0, 0.0)  # What the calibrated scale can hold.
    span: tuple[float, float] = (0.0, 0.0)  # What the reference has there.

    def because(self, cause: Cause, tensor: str = "", **figures: Any) -> Loss:
        return replace(self, cause=cause, tensor=tensor, **figures)
