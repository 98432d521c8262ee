"""In a loader's worker: which random generators the first batch draws from, and from what state."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

from firstfault.frameworks.torch.base import checksums, private, randomness, values
from firstfault.watched import bytecode, sites
from firstfault.watched.process import Process

_DEEPEST = 4  # As in `dataset.transform.transforms[0].rng`.
_MOST_OBJECTS = 256  # A cap on time, in each worker.
_MOST_ITEMS = 16  # Of one list, so that it leaves room for other objects.
_MOST_FIELDS = 64  # Likewise, of one object.
_LARGEST_FILE = 2**16  # A cap on disk: a few hundred records.
_FEWEST_VALUES = 4  # Batches of masks or of a few labels may be equal by chance.
_HASHED_ELEMENTS = 4096  # A cap on time, for a large batch.


def path_for(events: str, parent: int) -> str:
    return os.path.join(events, f"{parent}.streams")


def read(events: str) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError), open(path_for(events, os.getpid())) as file:
        return [json.loads(line) for line in file if line.endswith("\n")]
    return []


def fingerprints(generators: dict[str, Any]) -> dict[str, int]:
    return {name: checksums.of_generator(generator) for name, generator in generators.items()}


def install(process: Process) -> None:
    for fetcher in private.FETCHERS:
        _patch(process, fetcher)


def _patch(process: Process, fetcher: Any) -> None:
    fetch = fetcher.fetch

    def fetch_first(self: Any, indices: Any) -> Any:
        fetcher.fetch = fetch
        generators, before = {}, {}
        with process.shield:
            generators = dict(_generators(self))
            before = fingerprints(generators)
        batch = fetch(self, indices)
        with process.shield:
            after = fingerprints(generators)
            drawn = {key: [before[key], now] for key, now in after.items() if now != before[key]}
            _write(process, self, drawn, batch)
        return batch

    fetcher.fetch = fetch_first


def _write(process: Process, fetcher: Any, drawn: dict[str, Any], batch: Any) -> None:
    info, path = torch.utils.data.get_worker_info(), path_for(process.settings.events, os.getppid())
    if info is None:
        return
    kind = type(_innermost(fetcher.dataset))
    is_iterable = hasattr(fetcher, "dataset_iter")
    method = getattr(kind, "__iter__" if is_iterable else "__getitem__", None)
    code = getattr(method, "__code__", None)
    is_users = code and sites.owner(code.co_filename) == sites.USER
    record = {
        "seed": info.seed - info.id,
        "worker": info.id,
        "drawn": drawn,
        "batch": _digest(batch) if is_iterable else None,
        "code": [code.co_filename, _drawing_line(code, drawn)] if code and is_users else None,
    }
    with suppress(OSError), open(path, "a") as file:
        if file.tell() < _LARGEST_FILE:
            file.write(json.dumps(record) + "\n")


def _drawing_line(code: Any, drawn: dict[str, Any]) -> int:
    names = (path.rpartition(".")[2] for path in drawn)
    lines = (line for name in names for line in bytecode.lines_reading(code, name))
    return next(lines, int(code.co_firstlineno))


def _innermost(dataset: Any) -> Any:
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    return dataset


def _digest(batch: Any) -> int | None:
    tensors = [t for t in values.tensors_in(batch) if values.is_dense(t)]
    numbers = [tuple(tensor.flatten()[:_HASHED_ELEMENTS].tolist()) for tensor in tensors]
    return (
        hash(tuple(numbers)) if any(len(set(part)) >= _FEWEST_VALUES for part in numbers) else None
    )


def _generators(fetcher: Any) -> Iterator[tuple[str, Any]]:
    yield from randomness.global_generators().items()
    pending = [("dataset", _innermost(fetcher.dataset), 0), ("collate_fn", fetcher.collate_fn, 0)]
    module = sys.modules.get(type(pending[0][1]).__module__)
    if module and sites.owner(getattr(module, "__file__", None) or "<none>") == sites.USER:
        yield from ((n, v) for n, v in list(vars(module).items()) if randomness.is_generator(v))
    for _ in range(_MOST_OBJECTS):
        if not pending:
            return
        path, value, depth = pending.pop(0)
        if randomness.is_generator(value):
            yield path, value
        elif depth < _DEEPEST:
            pending += [(path + step, part, depth + 1) for step, part in _parts(value)]


def _parts(value: Any) -> list[tuple[str, Any]]:
    if type(value) in (list, tuple):
        return [(f"[{number}]", item) for number, item in enumerate(value[:_MOST_ITEMS])]
    if not type(value).__dictoffset__ or isinstance(value, type | ModuleType):
        return []
    fields = list(object.__getattribute__(value, "__dict__").items())
    return [(f".{name}", item) for name, item in fields[:_MOST_FIELDS]]
