"""ggml's own account of its types, and its dequantisers."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstfault.compare import metrics
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError

PLAIN_TYPES = {"f32": "float32", "f16": "float16", "f64": "float64"} | {
    f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)
}
_TYPE_COUNT = 39  # Those that every supported ggml knows; asking for another would abort.
_ToFloat = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantised", ctypes.c_bool),
        ("to_float", _ToFloat),
    )


@dataclass(frozen=True)
class Type:
    name: str
    block: int
    block_bytes: int
    to_float: Any

    def bytes_of(self, count: int) -> int:
        return count // self.block * self.block_bytes

    def decoded(self, raw: Any, shape: tuple[int, ...]) -> Array:
        if self.name in PLAIN_TYPES:
            return np.frombuffer(raw, PLAIN_TYPES[self.name]).reshape(shape)
        source, values = np.frombuffer(raw, np.uint8), np.empty(shape, np.float32)
        if not self.to_float or source.size != self.bytes_of(values.size) or shape[-1] % self.block:
            raise UsageError(f"ggml cannot read a {self.name} tensor of shape {list(shape)}")
        self.to_float(source.ctypes.data, values.ctypes.data, math.prod(shape))
        return values


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
        self.version = "unknown"
        if hasattr(self._library, "ggml_version"):
            self._library.ggml_version.restype = ctypes.c_char_p
            self.version = self._library.ggml_version().decode()

    def op_name(self, number: int) -> str:
        """For a number that came from ggml."""
        self._library.ggml_op_name.restype = ctypes.c_char_p
        return str(self._library.ggml_op_name(number).decode())

    def type(self, number: int, *, is_trusted: bool = False) -> Type:
        """A number is trusted if it came from ggml, and not from a file."""
        is_known = is_trusted or 0 <= number < _TYPE_COUNT
        traits = self._library.ggml_get_type_traits(number).contents if is_known else None
        if traits is None or not traits.block:
            raise UsageError(f"ggml has no tensor type {number}")
        return Type(traits.name.decode(), traits.block, traits.block_bytes, traits.to_float)


def array_of(
    library: Library, kind: int, raw: Any, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    """It shares the memory of `raw`, unless it had to be dequantised."""
    found = library.type(kind, is_trusted=True)
    if found.name in PLAIN_TYPES:
        return np.ndarray(shape, PLAIN_TYPES[found.name], raw, 0, strides)
    blocks = (*shape[:3], shape[3] // found.block, found.block_bytes)
    packed: Array = np.ndarray(blocks, np.uint8, raw, 0, (*strides, 1))
    return found.decoded(packed.tobytes(), shape)


def roundoff(type_name: str) -> float:
    """A product with quantised weights may round its other operand to 8 bits."""
    if type_name == "bf16":
        return metrics.roundoff("bfloat16")
    return metrics.roundoff(PLAIN_TYPES[type_name]) if type_name in PLAIN_TYPES else 2.0**-7
