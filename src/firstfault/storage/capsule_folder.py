"""A capsule on the disk: operations as JSON, and the tensors that enter them as safetensors."""

from __future__ import annotations

import json
import os
import resource
import shutil
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError
from firstfault.files import GIB, MIB, read_bytes, read_versioned
from firstfault.findings.finding import Finding, Location, Severity, optional, typed
from firstfault.storage.tensor_file import Stored, read_tensors

FORMAT = 2  # Format 1 holds the fault of a run, and format 2 that of a comparison.
MANIFEST, TENSORS, SCRIPT = "capsule.json", "tensors.safetensors", "repro.py"
DRAFT_PREFIX = ".capsule-"
LARGEST_TENSOR_BYTES = 32 * MIB
LARGEST_COMPARED_BYTES = 256 * MIB
MOST_OPERATIONS = 200
REFERENCE, CANDIDATE = "reference", "candidate"
_OPERATION_MANIFEST = "operation.json"  # What `compare` wrote before format 2.
_MOST_MEMORY_BYTES = 16 * GIB
_LARGEST_MANIFEST_BYTES = 16 * MIB
_KIND = "a firstfault capsule"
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


@dataclass(frozen=True)
class Program:
    """The candidate's operation, as data that only its framework's backend reads."""

    framework: str
    framework_version: str
    device: str
    definition: dict[str, Any]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Program:
        texts = [typed(data, key, str) for key in ("framework", "framework_version", "device")]
        return cls(texts[0], texts[1], texts[2], typed(data, "definition", dict))


@dataclass(frozen=True)
class ComparedCapsule:
    program: Program | None  # None where the operation cannot be written down.
    tensors: Mapping[str, Stored]  # Its operands and both results; neither, if it raises.
    finding: Finding


def name_a_draft() -> str:
    return f"{DRAFT_PREFIX}{os.urandom(4).hex()}"


def write_draft(
    folder: Path,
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
    """All of a capsule but its finding, or nothing. Returns the name of its folder."""
    manifest = {
        "format": 1,
        "framework": framework,
        "framework_version": framework_version,
        "device": device,
        "fault": fault,
        "path": list(map(asdict, path)),
        "smallest": list(map(asdict, smallest)),
    }
    return _write(folder, manifest, tensors, script)


def write_compared_draft(
    out: Path, program: Program | None, tensors: bytes, script: str | None
) -> str:
    manifest = {"format": 2, "program": program and asdict(program)}
    return _write(out / name_a_draft(), manifest, tensors, script)


def _write(folder: Path, manifest: dict[str, Any], tensors: bytes, script: str | None) -> str:
    text = json.dumps({**manifest, "tensors_crc32": _checksum(tensors)})
    files = {TENSORS: tensors, MANIFEST: text.encode()}
    files |= {SCRIPT: script.encode()} if script else {}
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


def limit_memory() -> None:
    """For the process that replays. Not with a GPU, whose driver reserves more than this."""
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY_BYTES, _MOST_MEMORY_BYTES))


def read_capsule(path: Path) -> Capsule | ComparedCapsule:
    """Given its folder, its manifest, or the output folder that holds it."""
    folder = path.parent if path.name in (MANIFEST, _OPERATION_MANIFEST) else path
    names = (
        MANIFEST,
        f"capsule/{MANIFEST}",
        _OPERATION_MANIFEST,
        f"operation/{_OPERATION_MANIFEST}",
    )
    file = folder / next((name for name in names if os.path.exists(folder / name)), MANIFEST)
    data = read_versioned(file, _KIND, "format", FORMAT, _LARGEST_MANIFEST_BYTES)
    try:
        if file.name == _OPERATION_MANIFEST:
            tensors = _tensors(file, None, LARGEST_COMPARED_BYTES)
            return ComparedCapsule(None, tensors, _finding_of(typed(data, "operation", dict)))
        return _compared(file, data) if data["format"] == 2 else _of_run(file, data)
    except ValueError as error:
        raise UsageError(f"{file} is not {_KIND}: {error}") from None


def _of_run(file: Path, data: Mapping[str, Any]) -> Capsule:
    path, smallest = (steps_of(typed(data, key, list)) for key in ("path", "smallest"))
    if typed(data, "fault", str) not in _FAULTS:
        raise ValueError(f"`fault` is none of {', '.join(_FAULTS)}")
    return Capsule(
        typed(data, "framework", str),
        typed(data, "framework_version", str),
        typed(data, "device", str),
        data["fault"],
        path,
        smallest,
        _tensors(file, typed(data, "tensors_crc32", str), LARGEST_TENSOR_BYTES),
        Finding.from_json(typed(data, "finding", dict)),
    )


def _compared(file: Path, data: Mapping[str, Any]) -> ComparedCapsule:
    program = optional(data, "program", dict)
    return ComparedCapsule(
        None if program is None else Program.from_json(program),
        _tensors(file, typed(data, "tensors_crc32", str), LARGEST_COMPARED_BYTES),
        Finding.from_json(typed(data, "finding", dict)),
    )


def _finding_of(operation: Mapping[str, Any]) -> Finding:
    name, location = typed(operation, "name", str), optional(operation, "location", dict)
    return Finding(
        rule="divergence/operation",
        severity=Severity.ERROR,
        title=f"`{name}` was blamed in a comparison",
        cause="This folder holds no finding; the report.json that was written beside it does.",
        op=name,
        module=optional(operation, "module", str),
        location=Location.from_json(location) if location else None,
    )


def steps_of(items: list[Any]) -> list[Step]:
    if not 0 < len(items) <= MOST_OPERATIONS:
        raise ValueError(f"a program has {len(items)} operations, not 1 to {MOST_OPERATIONS}")
    return [Step.from_json(item) for item in items]


def _tensors(manifest: Path, checksum: str | None, limit: int) -> dict[str, Stored]:
    file = manifest.with_name(TENSORS)
    raw = read_bytes(file, _KIND, limit + MIB)  # With room for its header.
    try:
        tensors = read_tensors(raw)
    except ValueError as error:
        raise UsageError(f"{file} is cut short or damaged: {error}") from None
    if checksum not in (None, _checksum(raw)):
        raise UsageError(f"{file} is damaged, or belongs to another capsule: its checksum differs")
    return tensors
