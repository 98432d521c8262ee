"""Write the safetensors format, which the watched process cannot count on having installed."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    item_size: int
    size: int
    write: Callable[[BinaryIO], Any]  # Called in turn, so that one tensor at a time is copied.


def write_tensors(file: BinaryIO, entries: Mapping[str, Entry], framework: str) -> None:
    # Widest first, so that every tensor is aligned for a reader that maps the file.
    ordered = sorted(entries.items(), key=lambda pair: -pair[1].item_size)
    header: dict[str, Any] = {"__metadata__": {"format": framework}}
    offset = 0
    for name, entry in ordered:
        span = [offset, offset + entry.size]
        header[name] = {"dtype": DTYPES[entry.dtype], "shape": entry.shape, "data_offsets": span}
        offset += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, entry in ordered:
        entry.write(file)
