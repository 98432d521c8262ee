"""whisper.cpp's model file: where its tensors lie, and writing one."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from firstfault.compare.backends.ggml.library import Library, Type
from firstfault.compare.metrics import Array
from firstfault.compare.targets import GGML_MAGIC
from firstfault.errors import UsageError

_SIZES = 11  # After the magic number: ten of the model, and its type.
_RENAMED = (
    ("model.", ""),
    ("encoder.layer_norm", "encoder.ln_post"),
    ("decoder.layer_norm", "decoder.ln"),
    ("layers", "blocks"),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("final_layer_norm", "mlp_ln"),
    ("_layer_norm", "_ln"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
    ("embed_positions.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
)


@dataclass(frozen=True)
class Entry:
    type: Type
    shape: tuple[int, ...]
    offset: int
    end: int


def file_name(transformers_name: str) -> str:
    for old, new in _RENAMED:
        transformers_name = transformers_name.replace(old, new)
    return transformers_name


def entries(path: Path, library: Library) -> dict[str, Entry]:
    found, size = {}, path.stat().st_size
    with path.open("rb") as file:

        def numbers(count: int) -> tuple[int, ...]:
            raw = file.read(4 * count)
            if len(raw) < 4 * count or min(values := struct.unpack(f"<{count}i", raw)) < 0:
                raise UsageError(f"{path} is cut short or damaged near byte {file.tell():,}")
            return values

        numbers(1 + _SIZES)
        file.seek(4 * math.prod(numbers(2)), 1)
        for _ in range(numbers(1)[0]):
            file.seek(numbers(1)[0], 1)
        while file.tell() < size:
            rank, name_length, number = numbers(3)
            shape, kind = numbers(min(max(rank, 1), 4))[::-1], library.type(number)
            name, offset = file.read(name_length).decode(errors="replace"), file.tell()
            found[name] = Entry(kind, shape, offset, offset + kind.bytes_of(math.prod(shape)))
            if file.seek(found[name].end) > size:
                raise UsageError(f"{path} is cut short in `{name[:80]}`")
    return found


def read(path: Path, entry: Entry) -> Array:
    raw = np.fromfile(path, np.uint8, entry.end - entry.offset, offset=entry.offset)
    return entry.type.decoded(raw, entry.shape)


def write(
    path: Path,
    sizes: Sequence[int],
    filters: Array,
    tokens: Sequence[bytes],
    weights: Iterable[tuple[str, Array]],
) -> None:
    with path.open("wb") as file:
        file.write(GGML_MAGIC + _packed(*sizes, 1, *filters.shape))
        file.write(filters.astype("<f4").tobytes() + _packed(len(tokens)))
        file.writelines(_packed(len(token)) + token for token in tokens)
        for name, values in weights:
            is_wide = values.ndim == 1 or "positional" in name
            is_column = "conv" in name and values.ndim == 1
            _write_tensor(file, name, values[:, None] if is_column else values, is_wide)


def write_repaired(
    source: Path, target: Path, known: Mapping[str, Entry], right: Mapping[str, Array]
) -> None:
    """A copy in which these float16 or float32 tensors have the right values."""
    target.write_bytes(source.read_bytes())
    with target.open("r+b") as file:
        for name, values in right.items():
            file.seek(known[name].offset)
            file.write(values.astype("<f4" if known[name].type.name == "f32" else "<f2").tobytes())


def _write_tensor(file: BinaryIO, name: str, values: Array, is_wide: bool) -> None:
    header = _packed(values.ndim, len(name.encode()), 0 if is_wide else 1, *values.shape[::-1])
    file.write(header + name.encode() + values.astype("<f4" if is_wide else "<f2").tobytes())


def _packed(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}i", *numbers)
