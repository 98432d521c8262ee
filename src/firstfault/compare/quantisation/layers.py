"""How far one quantised layer is off, and which of its tensors does not suit the scheme."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firstfault.compare import metrics
from firstfault.compare.metrics import Array
from firstfault.observations.divergence import Measured, Operation
from firstfault.observations.quantisation import Cause, Loss, Scheme

_CREST = 4  # The peak of a tensor without outliers, in standard deviations.
_ABNORMAL = 3  # Floors. Layers with normal weights and inputs stay under 2.
_UNEXPLAINED = 6  # Floors, for a result that no outlier explains. Sums that cancel reach 4.
FEWEST_VALUES = 8  # Fewer may all be near zero by chance, and so be far off.
_OUTLIER = 4  # Times the usual channel's peak.
_TOO_WIDE = 6  # Times the span of the values.


def rounding(bits: float | None) -> float:
    """The relative error of even steps from the lowest value to the highest."""
    return 2 * _CREST / 2**bits / math.sqrt(12) if bits else 0.0


def floor_of(scheme: Scheme) -> float:
    roundings = [scheme.weight_bits, *[scheme.activation_bits] * (1 + scheme.is_static)]
    return math.hypot(*map(rounding, roundings))


@dataclass(frozen=True)
class Channels:
    values: Array
    axis: int = -1

    @property
    def rows(self) -> Array:
        values = np.moveaxis(np.atleast_1d(self.values), self.axis, 0)
        return np.nan_to_num(values.reshape(len(values), -1).astype(np.float32))


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A layer and its float twin, run on the reference's input."""

    operation: Operation
    scheme: Scheme
    given: Channels | None
    expected: Channels
    got: Array
    weight: Channels | None = None  # The reference's, by output channel.
    rounded: Array | None = None  # The candidate's, as floats.
    by_weight: Array | None = None  # The twin's result with that weight.
    ranges: Sequence[tuple[float, float] | None] = (None, None)  # Fixed for the input and output.


@dataclass(frozen=True)
class Layer:
    measured: Measured
    error: float
    loss: Loss


def per_channel(weight: Channels, bits: float) -> tuple[Array, Array]:
    """Whole numbers in the weight's shape, and the scale of each channel."""
    scales = np.maximum(np.abs(weight.rows).max(1), 1e-12) / (2 ** (int(bits) - 1) - 1)
    return np.round(weight.values / along(scales, weight)), scales


def along(vector: Array, like: Channels) -> Array:
    return np.moveaxis(vector.reshape(-1, *[1] * (like.values.ndim - 1)), 0, like.axis)


def layer_of(trial: Trial) -> Layer:
    own, floor = metrics.difference(trial.expected.values, trial.got), floor_of(trial.scheme)
    error = _spread(trial.expected, trial.got) if own.is_finite else math.inf
    loss = Loss(scheme=trial.scheme, error=error)
    if error > _ABNORMAL * floor:
        loss = _explained(trial, loss, floor)
    return Layer(Measured(trial.operation, own, None, floor), error, loss)


def _spread(expected: Channels, got: Array) -> float:
    """One large channel hides the error of the others in the norm, so the median one counts too."""
    rows = expected.rows
    sizes = np.linalg.norm(rows, axis=1)
    gaps = np.linalg.norm(
        rows - Channels(got.reshape(expected.values.shape), expected.axis).rows, axis=1
    )
    if not sizes.any():
        return float(gaps.any())
    usual = np.median(gaps[sizes > 0] / sizes[sizes > 0])
    return float(max(np.linalg.norm(gaps) / np.linalg.norm(sizes), usual))


def _explained(trial: Trial, loss: Loss, floor: float) -> Loss:
    expected, by_weight = trial.expected, trial.by_weight
    if trial.scheme.activation_bits is None:
        by_weight = trial.got
    found = None
    if math.isfinite(loss.error):
        is_weight = by_weight is not None and _spread(expected, by_weight) > _spread(
            Channels(by_weight, expected.axis), trial.got
        )
        found = _of_weight(trial, loss) if is_weight else _of_activations(trial, loss, floor)
    is_far = loss.error > min(0.7, _UNEXPLAINED * floor) and trial.got.size >= FEWEST_VALUES
    return found or (loss.because(Cause.UNEXPLAINED) if is_far else loss)


def _of_weight(trial: Trial, loss: Loss) -> Loss | None:
    weight, bits = trial.weight, trial.scheme.weight_bits
    if weight is None or bits is None:
        return None
    peak = metrics.peak(weight.values)
    if trial.rounded is not None:
        gap = metrics.difference(weight.values, trial.rounded)
        if gap.largest > 3 * peak / 2 ** (bits - 1):  # Rounding moves it by half a step.
            return loss.because(Cause.WRONG_WEIGHT, "weight", peak=gap.got, usual=gap.expected)
        whole, scales = per_channel(weight, bits)
        is_shared = (
            _spread(weight, whole * along(scales, weight)) < _spread(weight, trial.rounded) / 2
        )
        if is_shared:
            return _outlier(weight, "weight", Cause.SHARED_SCALE, loss, ratio=1)
    columns = Channels(weight.values, 0 if weight.axis else 1)
    return _outlier(columns, "weight", Cause.OUTLIER, loss)


def _of_activations(trial: Trial, loss: Loss, floor: float) -> Loss | None:
    sides = {"input": trial.given, "output": trial.expected}
    for (name, side), limits in zip(sides.items(), trial.ranges, strict=True):
        if side is None or limits is None:
            continue
        span = min(0.0, float(side.values.min())), max(0.0, float(side.values.max()))
        if metrics.difference(side.values, side.values.clip(*limits)).error > floor:
            return loss.because(Cause.CLIPPED, name, limits=limits, span=span)
        if limits[1] - limits[0] > _TOO_WIDE * (span[1] - span[0]):
            return loss.because(Cause.WIDE_RANGE, name, limits=limits, span=span)
    rounded = list(sides.items())[: 1 + trial.scheme.is_static]
    found = (_outlier(side, name, Cause.OUTLIER, loss) for name, side in rounded if side)
    return next(filter(None, found), None)


def _outlier(
    tensor: Channels, name: str, cause: Cause, loss: Loss, ratio: float = _OUTLIER
) -> Loss | None:
    peaks = np.abs(tensor.rows).max(1)
    usual = float(np.median(peaks[peaks > 0])) if peaks.any() else math.inf
    if not peaks.max() > ratio * usual:
        return None
    large = np.flatnonzero(peaks >= max(ratio * usual, peaks.max() / 3))
    channels = tuple(map(int, large[np.argsort(-peaks[large])]))
    return loss.because(cause, name, channels=channels, peak=float(peaks.max()), usual=usual)
