"""A capsule on the disk: operations as JSON, and the tensors that enter them as safetensors."""

from __future__ import annotations

import json
import math
import os
import shutil
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError
from firstfault.findings.finding import Finding, optional, typed
from firstfault.storage.tensor_file import Stored, read_tensors

FORMAT = 1
MANIFEST, TENSORS, SCRIPT = "capsule.json", "tensors.safetensors", "repro.py"
DRAFT_PREFIX = ".capsule-"
LARGEST_TENSOR_BYTES = 32 * 2**20
MOST_OPERATIONS = 200
_LARGEST_MANIFEST_BYTES = 2**20
RAISES = "raises"
_FAULTS = ("nan", "inf", "-inf", RAISES)


@dataclass(frozen=True)
class Step:
    """One kernel. In its arguments, an object stands for a tensor, a type or an infinity."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[str | None]
    place: str | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Step:
        results = typed(data, "results", list)
        if not all(name is None or isinstance(name, str) for name in results):
            raise ValueError("`results` holds something other than names")
        return cls(
            typed(data, "op", str),
            typed(data, "args", list),
            typed(data, "kwargs", dict),
            results,
            optional(data, "place", str),
        )


@dataclass(frozen=True)
class Capsule:
    framework: str
    framework_version: str
    device: str
    fault: str  # What the last step of each program gives.
    path: list[Step]  # From the stored tensors to the fault.
    smallest: list[Step]  # The failing operation alone, on as few elements as will do.
    tensors: Mapping[str, Stored]
    finding: Finding


def write_draft(
    out: Path,
    *,
    framework: str,
    framework_version: str,
    device: str,
    fault: str,
    path: Sequence[Step],
    smallest: Sequence[Step],
    tensors: bytes,
    script: str,
) -> str:
    """All of a capsule but its finding, or nothing. Returns the name of its folder in `out`."""
    manifest = {
        "format": FORMAT,
        "framework": framework,
        "framework_version": framework_version,
        "device": device,
        "fault": fault,
        "tensors_crc32": _checksum(tensors),
        "path": list(map(asdict, path)),
        "smallest": list(map(asdict, smallest)),
    }
    files = {TENSORS: tensors, SCRIPT: script.encode(), MANIFEST: json.dumps(manifest).encode()}
    folder = out / f"{DRAFT_PREFIX}{os.urandom(4).hex()}"
    try:
        folder.mkdir(parents=True)
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder.name


def _checksum(raw: bytes) -> str:
    return f"{zlib.crc32(raw):08x}"


def read_capsule(path: Path) -> Capsule:
    """Given its folder, its manifest, or the output folder that holds it."""
    folder = path.parent if path.name == MANIFEST else path
    if not (folder / MANIFEST).exists() and (folder / "capsule" / MANIFEST).exists():
        folder = folder / "capsule"
    file = folder / MANIFEST
    try:
        data = json.loads(_contents(file, _LARGEST_MANIFEST_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is cut short or is not JSON: {error}") from None
    try:
        version = typed(data, "format", int)
        if version > FORMAT:
            raise UsageError(
                f"{file} has format {version}, and this firstfault reads up to {FORMAT}; upgrade it"
            )
        path_steps, smallest = (_steps(typed(data, key, list)) for key in ("path", "smallest"))
        if typed(data, "fault", str) not in _FAULTS:
            raise ValueError(f"`fault` is none of {', '.join(_FAULTS)}")
        return Capsule(
            typed(data, "framework", str),
            typed(data, "framework_version", str),
            typed(data, "device", str),
            data["fault"],
            path_steps,
            smallest,
            _tensors(folder / TENSORS, typed(data, "tensors_crc32", str)),
            Finding.from_json(typed(data, "finding", dict)),
        )
    except ValueError as error:
        raise UsageError(f"{file} is not a firstfault capsule: {error}") from None


def _steps(items: list[Any]) -> list[Step]:
    if not 0 < len(items) <= MOST_OPERATIONS:
        raise ValueError(f"a program has {len(items)} operations, not 1 to {MOST_OPERATIONS}")
    return [Step.from_json(item) for item in items]


def _tensors(file: Path, expected: str) -> dict[str, Stored]:
    raw = _contents(file, LARGEST_TENSOR_BYTES + _LARGEST_MANIFEST_BYTES)
    try:
        tensors = read_tensors(raw)
    except ValueError as error:
        raise UsageError(f"{file} is cut short or damaged: {error}") from None
    if _checksum(raw) != expected:
        raise UsageError(f"{file} is damaged, or belongs to another capsule: its checksum differs")
    return tensors


def _contents(file: Path, limit: int) -> bytes:
    if file.exists() and not file.is_file():
        raise UsageError(f"{file} is not a regular file")
    try:
        with file.open("rb") as stream:
            raw = stream.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    if len(raw) > limit:
        raise UsageError(f"{file} is over {math.ceil(limit / 2**20)} MiB, too large for a capsule")
    return raw
