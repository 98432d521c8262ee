"""ranks-N.json: what one node knows of its ranks, for `firstfault report` to merge."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import struct
import types
import typing
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError
from firstfault.files import MIB, read_versioned
from firstfault.findings.finding import Location, strict_json
from firstfault.observations.distributed import Job, unpack_norms, unpack_rows

FORMAT = 1
_LARGEST_BYTES = 512 * MIB
_MOST_RANKS = 2**20


def write_job(job: Job, folder: Path, redact: Callable[[Any], Any]) -> str:
    """Returns the file's name, which differs from node to node."""
    name = f"ranks-{min(rank.number for rank in job.ranks)}.json"
    draft = folder / f".{name}.part"

    @functools.cache
    def line(location: Location) -> Any:
        return redact(vars(location))  # Its source is the only text in here that can hold a secret.

    def fields(value: Any) -> Any:
        if type(value) is Location:
            return line(value)
        given = ((k, v) for k, v in vars(value).items() if v is not None)
        return {k: strict_json(v) if type(v) is float else v for k, v in given}

    try:
        draft.write_text(json.dumps({"format": FORMAT, **vars(job)}, default=fields))
        os.replace(draft, folder / name)
    finally:
        draft.unlink(missing_ok=True)
    return name


def read_job(file: Path) -> Job:
    data = read_versioned(file, "a file of ranks", "format", FORMAT, _LARGEST_BYTES)
    try:
        job: Job = reader(Job)(data)
        if not 0 < job.world_size <= _MOST_RANKS:
            raise ValueError(f"`world_size` is not from 1 to {_MOST_RANKS:,}")
        for replica in (replica for rank in job.ranks for replica in rank.replicas):
            unpack_norms(replica.first_weights)
            for snapshot in replica.snapshots:
                unpack_rows(snapshot.rows)
                if len(snapshot.weights) != len(replica.first_weights):
                    raise ValueError("a snapshot has too few norms")
    except (ValueError, TypeError, OverflowError, struct.error) as error:
        raise UsageError(f"{file} is not a file of ranks: {error}") from None
    return job


@functools.cache
def reader(kind: Any) -> Callable[[Any], Any]:
    """Builds a value of this type from JSON, and checks it on the way."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        present = reader(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin in (tuple, list):
        item = reader(arguments[0])
        return lambda data: origin(map(item, _checked(list, data)))
    if dataclasses.is_dataclass(kind):
        parts = {name: reader(hint) for name, hint in typing.get_type_hints(kind).items()}
        build: Any = kind
        return lambda data: build(
            **{k: parts[k](v) for k, v in _checked(dict, data).items() if k in parts}
        )
    if kind is float or issubclass(kind, Enum):
        return kind  # type: ignore[no-any-return]
    return functools.partial(_checked, kind)


def _checked(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        raise ValueError(f"found {type(data).__name__} in place of {kind.__name__}")
    return data
