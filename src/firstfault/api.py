"""Remedies to keep in a program. They need no `firstfault run`."""

from __future__ import annotations

import importlib
import math
import sys
from numbers import Real
from typing import Any, Protocol, TypeVar

Batch = TypeVar("Batch")


class Handle(Protocol):
    def remove(self) -> None:
        """Take the remedy off again."""


def clip_error(module: Any, threshold: float) -> Handle:
    """Clamp the gradient of each output of `module` to ±threshold, as it flows back.

    Clipping the parameters' gradients comes after backward, when an overflow has already spread.
    In an `nn.RNN`, `nn.GRU` or `nn.LSTM` that runs one way, the state is clamped every 8 steps.
    """
    _check_positive("threshold", threshold)
    return _adapter().ErrorClipping(module, threshold)  # type: ignore[no-any-return]


def run_in_float32(module: Any) -> Handle:
    """Compute `module` in float32, in a half-precision model or under autocast.

    Its parameters keep their type. Without autocast, results are cast back to the input's type.
    """
    return _adapter().Float32(module)  # type: ignore[no-any-return]


def drop_bad_samples(batch: Batch, *, limit: float = math.inf) -> Batch:
    """Leave out each sample that holds a NaN, an infinity or a magnitude above `limit`.

    `batch` is a tensor, or a tuple, list or dict of them, with the samples along dimension 0.
    """
    _check_positive("limit", limit)
    return _adapter().drop_bad_samples(batch, limit)  # type: ignore[no-any-return]


def _check_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r}")


def _adapter() -> Any:
    if "torch" not in sys.modules:
        raise TypeError("expected a PyTorch module or tensor, but PyTorch has not been imported")
    return importlib.import_module("firstfault.frameworks.torch.remedies")
