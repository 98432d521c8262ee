"""How far apart two tensors are, and how far rounding alone takes them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstfault.errors import UsageError
from firstfault.observations.divergence import Difference, OutputChange
from firstfault.rules.rounding import HALF as HALF
from firstfault.rules.rounding import SINGLE as SINGLE
from firstfault.rules.rounding import output_limit as output_limit
from firstfault.rules.rounding import own_limit as own_limit
from firstfault.rules.rounding import roundoff as roundoff

Array = NDArray[Any]
Outputs = Mapping[str, Array]

_CHUNK = 2**14
# Masks are "very negative" in each type's own way: -1e9, the type's lowest value, or -inf.
MASK, _WIDE_MASK = -6e4, -1e8


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc"


def difference(reference: Array, candidate: Array) -> Difference:
    if reference.shape != candidate.shape:
        if reference.squeeze().shape != candidate.squeeze().shape:
            shapes = f"has shape {list(candidate.shape)}, not {list(reference.shape)}"
            return Difference(problem=shapes, size=reference.size)
        candidate = candidate.reshape(reference.shape)
    if "c" in (reference.dtype.kind, candidate.dtype.kind):
        reference, candidate = (np.stack([a.real, a.imag], -1) for a in (reference, candidate))
    if not reference.size:
        return Difference()
    expected, got = reference.reshape(-1), candidate.reshape(-1)
    if is_float(reference) or is_float(candidate):
        nmse, largest, at, nans, infinities = _of_floats(expected, got)
    else:  # An index that is off by one is as wrong as any other.
        wrong = expected != got
        nmse, at, nans, infinities = float(wrong.mean()), int(wrong.argmax()), 0, 0
        largest = abs(float(expected[at]) - float(got[at]))
    return Difference(
        nmse=nmse,
        largest=largest,
        where=tuple(map(int, np.unravel_index(at, reference.shape))),
        expected=float(expected[at]),
        got=float(got[at]),
        nans=nans,
        infinities=infinities,
        size=reference.size,
    )


def error(reference: Array, candidate: Array) -> float:
    """That of `difference`, with a short cut for two small vectors of ordinary floats."""
    if reference.dtype.kind == candidate.dtype.kind == "f":
        a, b = reference.astype(np.float64), candidate.astype(np.float64)
        with np.errstate(all="ignore"):
            energy, squared_error = float(a @ a), float((a - b) @ (a - b))
        if 0 < energy < MASK**2 and math.isfinite(squared_error):
            return math.sqrt(squared_error / energy)
    return difference(reference, candidate).error


def _of_floats(expected: Array, got: Array) -> tuple[float, float, int, int, int]:
    squared_error = energy = other_energy = largest = 0.0
    at = nans = infinities = 0
    first_stray = None
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _CHUNK):  # In float64, without a whole copy of it.
            a, b = (side[start : start + _CHUNK].astype(np.float64) for side in (expected, got))
            gap = np.abs(a - b)
            if not (math.isfinite(gap.max()) and a.min() > MASK):
                masked = (a <= MASK) & (b <= MASK) & ((a <= _WIDE_MASK) | np.isfinite(b))
                nan = np.isnan(a) != np.isnan(b)
                infinite = (np.isinf(a) | np.isinf(b)) & (a != b) & ~nan & ~masked
                if first_stray is None and (nan | infinite).any():
                    first_stray = start + int((nan | infinite).argmax())
                nans, infinities = nans + int(nan.sum()), infinities + int(infinite.sum())
                left_out = masked | ~np.isfinite(gap)
                a[left_out] = b[left_out] = gap[left_out] = 0
            squared_error += float(gap @ gap)
            energy, other_energy = energy + float(a @ a), other_energy + float(b @ b)
            if gap.max() > largest:
                largest, at = float(gap.max()), start + int(gap.argmax())
    nmse = squared_error / (energy or other_energy) if squared_error else 0.0
    where = at if first_stray is None else first_stray
    return math.inf if math.isnan(nmse) else nmse, largest, where, nans, infinities


def peak(array: Array) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(array) if is_float(array) else np.abs(array.astype(np.float64))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def scale_between(reference: Array, candidate: Array, limit: float) -> float | None:
    """The one factor that explains the whole difference, if there is one."""
    a, b = (np.asarray(side.real, np.float64).reshape(-1) for side in (reference, candidate))
    with np.errstate(all="ignore"):
        factor = float(a @ b / (a @ a)) if a.size == b.size > 1 else math.nan
    is_usable = math.isfinite(factor) and factor != 0
    return factor if is_usable and difference(a * factor, b).error <= limit else None


def is_transposed(reference: Array, candidate: Array) -> bool:
    """Only a square matrix can be, and keep its shape."""
    if reference.ndim != 2 or not reference.shape == reference.T.shape == candidate.shape:
        return False
    return difference(reference.T, candidate).error < min(
        0.25, difference(reference, candidate).error / 4
    )


def paired(reference: Outputs, candidate: Outputs) -> dict[str, str]:
    """The candidate's name for each output that both have: the same, or by shape, or by order."""
    if reference.keys() == candidate.keys():
        pairs = {name: name for name in reference}
    else:
        pairs = {name: name for name in reference if name in candidate and name[:6] != "output"}
        for name in (name for name in reference if name not in pairs):
            shape = reference[name].squeeze().shape
            free = (other for other in candidate if other not in pairs.values())
            if other := next((o for o in free if candidate[o].squeeze().shape == shape), None):
                pairs[name] = other
    if not (pairs := pairs or dict(zip(reference, candidate, strict=False))):
        raise UsageError("the model returned no tensor of numbers, so there is nothing to compare")
    return pairs


def output_change(reference: Outputs, candidate: Outputs, *, exact: bool = False) -> OutputChange:
    """Unless `exact`, integers count only where there is nothing else: near ties flip them."""
    pairs = paired(reference, candidate)
    names = [name for name in pairs if exact or is_float(reference[name])] or list(pairs)
    differences = {name: difference(reference[name], candidate[pairs[name]]) for name in names}
    worst = max(differences, key=lambda name: differences[name].error)
    scores = next((name for name in names if "logits" in name), worst)
    return OutputChange(
        name=worst,
        difference=differences[worst],
        top_choices=_top_choices(reference[scores], candidate[pairs[scores]]),
    )


def rounding_noise(in_float64: Outputs, outputs: Outputs) -> float:
    error = output_change(in_float64, outputs).difference.error
    return error if error < 1e-3 else 0.0  # More than that is another path, and not rounding.


def _top_choices(reference: Array, candidate: Array) -> tuple[int, int] | None:
    has_choices = reference.dtype.kind == "f" and reference.ndim > 1 and reference.shape[-1] > 1
    if not has_choices or reference.shape != candidate.shape or not reference.size:
        return None
    changed = (reference.argmax(-1) != candidate.argmax(-1)) | np.isnan(candidate).any(-1)
    return int((changed & ~np.isnan(reference).any(-1)).sum()), changed.size
