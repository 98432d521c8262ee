"""Look at tensors' numbers. Arrays come from `Tensor.numpy()`; NumPy itself is not imported."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from firstfault.frameworks.paddle.base import private
from firstfault.observations.common import Shape
from firstfault.observations.nonfinite import BadValue
from firstfault.training import elements
from firstfault.watched import trees

NAN, INF, MINUS_INF = elements.NAN, elements.INF, elements.MINUS_INF
_WIDE = (paddle.float32, paddle.float64)
_FLOATS = (*_WIDE, paddle.float16, paddle.bfloat16)
_HALF_UNDERFLOW = 3e-8  # Half of float16's least number, 2**-24.


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOATS


def rounds_to_zero(number: float, tensor: Tensor) -> bool:
    """In that tensor's type."""
    return bool(number <= (_HALF_UNDERFLOW if tensor.dtype == paddle.float16 else 0))


def size_in_bytes(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def array(tensor: Tensor | None) -> Any:
    """A copy of a floating-point tensor's elements; None for any other."""
    local = private.dense(tensor) if tensor is not None and is_float(tensor) else None
    if local is None:
        return None
    return (local if local.dtype in _WIDE else local.detach().astype("float32")).numpy()


def mask_of(numbers: Any, kind: str) -> Any:
    return numbers != numbers if kind == NAN else numbers == float(kind)


def inspect(tensor: Tensor | None) -> tuple[float, tuple[str, ...]]:
    """The largest finite magnitude, and the kinds of non-finite value."""
    numbers = array(tensor)
    if numbers is None or not numbers.size:
        return 0.0, ()
    magnitudes = abs(numbers)
    if (peak := float(magnitudes.max())) < math.inf:
        return peak, ()
    kinds = tuple(kind for kind in (NAN, INF, MINUS_INF) if mask_of(numbers, kind).any())
    return float(magnitudes[magnitudes < math.inf].max(initial=0)), kinds


def kinds_in(tensor: Tensor | None) -> tuple[str, ...]:
    return inspect(tensor)[1]


def finite_range(numbers: Any) -> tuple[float | None, float | None]:
    finite = numbers[abs(numbers) < math.inf]
    return (float(finite.min()), float(finite.max())) if finite.size else (None, None)


def first_true(mask: Any) -> Shape:
    return elements.unravel(int(mask.argmax()), mask.shape)


def bad_value(tensor: Tensor, mask: Any = None) -> BadValue:
    numbers = array(tensor)
    bad = ~(abs(numbers) < math.inf)
    element = first_true(bad if mask is None else mask)
    return BadValue(
        value=float(numbers[element]),
        dtype=dtype_of(tensor),
        shape=tuple(numbers.shape),
        element=element,
        count=int(bad.sum()),
    )


def at(numbers: Any, element: Shape) -> float | None:
    """The number that broadcasting brings to this element of a result."""
    if numbers is None or not numbers.size:
        return None
    places = (*[0] * numbers.ndim, *element)[len(element) :]
    own = tuple(0 if size == 1 else n for n, size in zip(places, numbers.shape, strict=True))
    is_inside = all(n < size for n, size in zip(own, numbers.shape, strict=True))
    return float(numbers[own]) if is_inside else None


def norm(tensors: Iterable[Tensor]) -> float:
    """Of all together, in one wait for the device. Not finite only if an element is not."""
    kept, squares = [], []
    for tensor in tensors:
        local = private.dense(tensor)
        if local is not None and local.dtype in _FLOATS and 0 not in local.shape:
            kept.append(local)
            local = local.detach()
            square = private.squared_norm(local if local.dtype in _WIDE else local.cast("float32"))
            squares.append(square if square.dtype == paddle.float32 else square.cast("float32"))
    if not squares:
        return 0.0
    total = math.fsum(private.stack(squares, 0).numpy().ravel().tolist())
    return math.sqrt(total) if total < math.inf else elements.total_norm(kept, inspect, _norm_over)


def _norm_over(tensor: Tensor, largest: float) -> float:
    return math.sqrt(((array(tensor).astype("float64") / largest) ** 2).sum())


def overwrite(tensor: Tensor, contents: Tensor) -> None:
    tensor.detach().copy_(contents, True)


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if private.dense(tensor) is not None else tensor.detach()


def leaves(value: Any, kind: Any = Tensor) -> list[Any]:
    return trees.leaves(value, kind)
