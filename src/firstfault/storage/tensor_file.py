"""The safetensors format, which the watched process cannot count on having installed."""

from __future__ import annotations

import json
import math
import mmap
import struct
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

# Each type's name in the file, and the bytes of one element.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint64": ("U64", 8),
    "uint32": ("U32", 4),
    "uint16": ("U16", 2),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
    "complex64": ("C64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float4_e2m1fn_x2": ("F4", 1),
}
PAIRS = "float4_e2m1fn_x2"  # Two numbers in each element. The file's shape counts the numbers.
_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_LARGEST_SIZE = 2**40


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int
    write: Callable[[BinaryIO], Any]  # Called in turn, so that one tensor at a time is copied.


def write_tensors(file: BinaryIO, entries: Mapping[str, Entry], framework: str) -> None:
    # Widest first, so that every tensor is aligned for a reader that maps the file.
    ordered = sorted(entries.items(), key=lambda pair: -DTYPES[pair[1].dtype][1])
    header: dict[str, Any] = {"__metadata__": {"format": framework}}
    offset = 0
    for name, entry in ordered:
        span = [offset, offset + entry.size]
        shape = (*entry.shape[:-1], 2 * entry.shape[-1]) if entry.dtype == PAIRS else entry.shape
        header[name] = {"dtype": DTYPES[entry.dtype][0], "shape": shape, "data_offsets": span}
        offset += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, entry in ordered:
        entry.write(file)


def read_tensors(raw: bytes | mmap.mmap) -> dict[str, Stored]:
    """Raises ValueError for anything but a whole, consistent file."""
    start = 8 + int.from_bytes(raw[:8], "little")
    if len(raw) < start:
        raise ValueError("its header is cut short")
    try:
        header = json.loads(raw[8:start])
        header.pop("__metadata__", None)
        tensors = {name: _stored(raw, start, **entry) for name, entry in header.items()}
    except (AttributeError, LookupError, TypeError, RecursionError):
        raise ValueError("its header is not that of a safetensors file") from None
    return tensors


def _stored(
    raw: bytes | mmap.mmap, start: int, dtype: str, shape: list[int], data_offsets: Any
) -> Stored:
    if dtype not in _NAMES:
        raise ValueError(f"it holds a tensor of the type {dtype!r:.20}, which cannot be read")
    name, (begin, end) = _NAMES[dtype], data_offsets
    if not all(type(n) is int and 0 <= n < _LARGEST_SIZE for n in (*shape, begin, end)):
        raise TypeError
    if name == PAIRS:
        shape = [*shape[:-1], shape[-1] // 2]
    if end - begin != DTYPES[name][1] * math.prod(shape) or start + end > len(raw):
        raise ValueError("a tensor is cut short")
    return Stored(name, tuple(shape), raw[start + begin : start + end])
