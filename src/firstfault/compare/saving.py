"""Keep the blamed operation with its inputs and both results."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np

from firstfault.compare.metrics import Array
from firstfault.observations.divergence import Operation
from firstfault.storage.capsule_folder import TENSORS
from firstfault.storage.tensor_file import DTYPES, Entry, write_tensors

FOLDER, MANIFEST = "operation", "operation.json"
_LARGEST_BYTES = 256 * 2**20


def save_operation(
    out: Path | None, operation: Operation, tensors: Mapping[str, Array]
) -> str | None:
    """Returns the folder's name. What is too large is left out, and the manifest says so."""
    if out is None:
        return None
    entries, room = {}, _LARGEST_BYTES
    for name, array in sorted(tensors.items(), key=lambda pair: pair[1].nbytes):
        if array.dtype.name in DTYPES and array.nbytes <= room:
            entries[name], room = _entry(array), room - array.nbytes
    manifest = {
        "format": 1,
        "operation": asdict(operation),
        "tensors": [name for name in tensors if name in entries],
        "left_out": [name for name in tensors if name not in entries],
    }
    try:
        (out / FOLDER).mkdir(exist_ok=True)
        with (out / FOLDER / TENSORS).open("wb") as file:
            write_tensors(file, entries, "np")
        (out / FOLDER / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    except OSError:
        return None
    return FOLDER


def _entry(array: Array) -> Entry:
    return Entry(
        array.dtype.name,
        array.shape,
        array.nbytes,
        lambda file: file.write(np.ascontiguousarray(array).tobytes()),
    )
