"""Remedies to keep in a program, and `restore`. They need no `firstfault run`."""

from __future__ import annotations

import importlib
import math
import os
import sys
from numbers import Real
from typing import Any, NamedTuple, Protocol, TypeVar

Batch = TypeVar("Batch")


class Handle(Protocol):
    def remove(self) -> None:
        """Take the remedy off again."""


class Restored(NamedTuple):
    """How much was done when the checkpoint was saved."""

    epochs: int
    updates: int


def restore(folder: str | os.PathLike[str], /, **objects: Any) -> Restored:
    """Load a checkpoint into these objects, and put the random state back.

    Give each under the name of its variable: `restore("saved", model=model, optimizer=optimizer)`.
    Of a folder with several checkpoints, the latest is taken. Call it just before the loop.
    A wrong folder raises FileNotFoundError, and a wrong name or shape ValueError, before anything
    is changed. In a first run, its own --checkpoint-dir gives 0 epochs and 0 updates.
    """
    resuming = importlib.import_module("firstfault.training.resuming")
    return Restored(*resuming.resume(os.fspath(folder), objects))


def clip_error(module: Any, threshold: float) -> Handle:
    """Clamp the gradient of each output of `module` to ±threshold, as it flows back.

    Clipping the parameters' gradients comes after backward, when an overflow has already spread.
    In an `nn.RNN`, `nn.GRU` or `nn.LSTM` that runs one way, the state is clamped every 8 steps.
    `module` is PyTorch's or Paddle's; there the first of those layers is `nn.SimpleRNN`.
    """
    _check_positive("threshold", threshold)
    return _adapter(module).ErrorClipping(module, threshold)  # type: ignore[no-any-return]


def run_in_float32(module: Any) -> Handle:
    """Compute `module` in float32, in a half-precision model or under autocast.

    Its parameters keep their type. Without autocast, results are cast back to the input's type.
    """
    if _is_paddles(module):
        raise TypeError("run_in_float32 is for PyTorch; use `paddle.amp.auto_cast(enable=False)`")
    return _adapter(module).Float32(module)  # type: ignore[no-any-return]


def drop_bad_samples(batch: Batch, *, limit: float = math.inf) -> Batch:
    """Leave out each sample that holds a NaN, an infinity or a magnitude above `limit`.

    `batch` is a tensor, or a tuple, list or dict of them, with the samples along dimension 0.
    """
    _check_positive("limit", limit)
    return _adapter(batch).drop_bad_samples(batch, limit)  # type: ignore[no-any-return]


def _check_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r}")


def _is_paddles(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_paddles, value.values() if isinstance(value, dict) else value))
    paddle: Any = sys.modules.get("paddle")
    return paddle is not None and isinstance(value, (paddle.Tensor, paddle.nn.Layer))


def _adapter(subject: Any) -> Any:
    imported = [name for name in ("torch", "paddle") if name in sys.modules]
    if not imported:
        raise TypeError("expected a module or tensor, but neither PyTorch nor Paddle is imported")
    framework = "paddle" if _is_paddles(subject) else imported[0]
    return importlib.import_module(f"firstfault.frameworks.{framework}.remedies")
