"""The noise floor: how far rounding alone takes two computations apart."""

from __future__ import annotations

# The largest relative error of one rounding.
_ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}
SINGLE, HALF = _ROUNDOFF["float32"], _ROUNDOFF["float16"]


def roundoff(dtype: str) -> float:
    return _ROUNDOFF.get(dtype, SINGLE)


def own_limit(floor: float) -> float:
    """Long sums, and fast forms of exp or erf, take float32 kernels far past one rounding."""
    return max(8 * floor, 1e-4)


def output_limit(floor: float, measured: float = 0.0) -> float:
    """An error at the output above this is looked into. `measured` is the reference's own."""
    return max(8 * floor, 1e-2) if floor > SINGLE else max(30 * measured, 2e-5)
