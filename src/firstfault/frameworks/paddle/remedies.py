"""The public fixes for Paddle. Pickled models refer to this file."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from firstfault.frameworks.paddle.base import values
from firstfault.watched.trees import mapped

_CHUNK_STEPS = 8  # Even at 1,000-fold growth a step, so many stay within float32.


class ErrorClipping:
    def __init__(self, layer: Any, threshold: float) -> None:
        if not isinstance(layer, nn.Layer):
            raise TypeError(f"expected a paddle.nn.Layer, not {type(layer).__name__}")
        self._threshold = threshold
        self._hook = layer.register_forward_post_hook(self._after)
        self._recurrent = None
        if runs_one_way(layer) and "forward" not in vars(layer):
            self._recurrent, layer.forward = layer, self._in_chunks

    def remove(self) -> None:
        self._hook.remove()
        if self._recurrent is not None:
            vars(self._recurrent).pop("forward", None)

    def _in_chunks(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Any = None
    ) -> Any:
        layer: Any = self._recurrent
        forward = functools.partial(type(layer).forward, layer)
        if sequence_length is not None or not paddle.is_grad_enabled():
            return forward(inputs, initial_states, sequence_length)
        time = 0 if layer.time_major else 1
        return in_chunks(forward, inputs, initial_states, time, self._threshold)

    def _after(self, layer: Any, args: Any, output: Any) -> None:
        clip_gradient(output, self._threshold)


def runs_one_way(layer: Any) -> bool:
    return type(layer) in (nn.SimpleRNN, nn.GRU, nn.LSTM) and layer.num_directions == 1


def in_chunks(
    run: Callable[[Tensor, Any], Any], inputs: Tensor, state: Any, time: int, threshold: float
) -> tuple[Tensor, Any]:
    """A recurrent layer hides its steps, so run it a few at a time and clamp in between."""
    outputs = []
    for start in range(0, inputs.shape[time], _CHUNK_STEPS):
        chunk = paddle.slice(inputs, [time], [start], [start + _CHUNK_STEPS])
        output, state = run(chunk, state)
        outputs.append(output)
        clip_gradient(state, threshold)
    return paddle.concat(outputs, time), state


def clip_gradient(result: Any, threshold: float) -> Any:
    for tensor in values.leaves(result):
        if not tensor.stop_gradient and values.is_float(tensor):
            tensor.register_hook(functools.partial(_clamped, threshold))
    return result


def _clamped(threshold: float, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clip(-threshold, threshold)


def drop_bad_samples(batch: Any, limit: float) -> Any:
    tensors = [tensor for tensor in values.leaves(batch) if tensor.ndim]
    if not tensors:
        raise TypeError("expected a tensor, or a tuple, list or dict of tensors")
    size = len(tensors[0])
    if sizes := {len(tensor) for tensor in tensors} - {size}:
        raise ValueError(f"the batch has tensors of {size} and of {min(sizes)} samples")
    dropped: set[int] = set()
    for numbers in (found for found in map(values.array, tensors) if found is not None):
        is_bad = ~((abs(numbers) <= limit) & (abs(numbers) < math.inf))
        dropped.update(is_bad.nonzero()[0].tolist())
    if not dropped:
        return batch
    kept = paddle.to_tensor([row for row in range(size) if row not in dropped], "int64")
    return mapped(batch, lambda t: t[kept] if t.ndim else t, Tensor)
