"""Keep the blamed operation, its operands and both results as a capsule."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from firstfault.compare import rerun
from firstfault.compare.metrics import Array
from firstfault.storage import capsule_folder
from firstfault.storage.capsule_folder import CANDIDATE, LARGEST_COMPARED_BYTES, REFERENCE, Program
from firstfault.storage.tensor_file import DTYPES, Entry, Stored, write_tensors

_LARGEST_DEFINITION = 2**17  # Characters; the manifest is indented, and holds the finding too.


@dataclass(frozen=True)
class Excerpt:
    """The part of the candidate that gives one result."""

    program: Program
    operands: Mapping[str, Stored]
    script: str | None = None
    can_run_here: bool = True  # Otherwise its library belongs to another process.


def stored(array: Array) -> Stored:
    return Stored(array.dtype.name, array.shape, array.tobytes())


def save_capsule(
    out: Path | None,
    results: tuple[Array, Array] | None,
    excerpt: Excerpt | None = None,
    operands: Iterable[Array] = (),
) -> str | None:
    """Returns the draft's name. `results` are the reference's and the candidate's, or None if the
    operation raises. `operands` are stored where the excerpt does not bring the error back.
    """
    if out is None:
        return None
    tensors = dict(zip((REFERENCE, CANDIDATE), map(stored, results or ()), strict=False))
    if not _fits(tensors):
        return None
    if excerpt and _is_faithful(excerpt, whole := {**excerpt.operands, **tensors}):
        return _write(out, whole, excerpt.program, excerpt.script)
    for n, array in enumerate(operands):
        more = {**tensors, f"input.{n}": stored(np.asarray(array))}
        tensors = more if _fits(more) else tensors
    return _write(out, tensors, None, None) if results else None


def _fits(tensors: Mapping[str, Stored]) -> bool:
    size = sum(len(tensor.data) for tensor in tensors.values())
    return size <= LARGEST_COMPARED_BYTES and all(t.dtype in DTYPES for t in tensors.values())


def _is_faithful(excerpt: Excerpt, tensors: Mapping[str, Stored]) -> bool:
    if not _fits(tensors) or len(json.dumps(excerpt.program.definition)) > _LARGEST_DEFINITION:
        return False
    return not excerpt.can_run_here or bool(
        rerun.answer(excerpt.program, tensors).get("reproduced")
    )


def _write(
    out: Path, tensors: Mapping[str, Stored], program: Program | None, script: str | None
) -> str | None:
    def entry(tensor: Stored) -> Entry:
        return Entry(tensor.dtype, tensor.shape, len(tensor.data), lambda f: f.write(tensor.data))

    write_tensors(raw := io.BytesIO(), {name: entry(t) for name, t in tensors.items()}, "np")
    try:
        return capsule_folder.write_compared_draft(out, program, raw.getvalue(), script)
    except OSError:
        return None
