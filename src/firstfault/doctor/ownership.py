"""Native files that two distributions have installed, or that one has lost."""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from firstfault.doctor.records import Distribution, Records
from firstfault.doctor.requirements import Requirements
from firstfault.observations.package import Collision, Incomplete

_FULLER = re.compile(r"-(gpu|contrib)\b")  # A build that does all that the plain one does.
_CHUNK_BYTES = 2**20


def shared_files(records: Records) -> dict[tuple[Distribution, ...], list[str]]:
    """By the distributions that list them, with contents that differ."""
    claims = {path: listers for path, listers in records.listers.items() if len(listers) > 1}
    # Two releases of one compiled package may name their modules apart, and still share the rest.
    neighbours: dict[str, dict[Distribution, None]] = defaultdict(dict)
    for path, listers in records.listers.items():
        neighbours[f"{os.path.dirname(path)}/__init__.py"] |= dict.fromkeys(listers)
    for path, near in neighbours.items():
        if len(near) > 1 and os.path.exists(path) and "/nvidia/" not in path:
            claims[path] = [one for one in near if one.listed(path)]
    shared = defaultdict(list)
    for path, listers in claims.items():
        if not all(one.conda for one in listers):  # conda warns of its own.
            listed = filter(None, (one.listed(path) for one in listers))
            if any(len({*values} - {None}) > 1 for values in zip(*listed, strict=True)):
                shared[tuple(listers)].append(path)
    return shared


def collision(
    listers: Sequence[Distribution],
    paths: Sequence[str],
    records: Records,
    requirements: Requirements,
    *,
    has_failed: bool = False,
) -> Collision:
    holder = _holder(listers, paths[0])

    def merit(one: Distribution) -> tuple[bool, ...]:
        is_current, is_required = one not in records.stale, bool(requirements.on(one))
        is_fuller, was_lost = bool(_FULLER.search(one.name)), has_failed and one is not holder
        is_alone = all(other.name != one.name for other in listers if other is not one)
        return is_current, is_fuller, was_lost and is_alone, is_required, one is holder

    kept = max(listers, key=merit)
    return Collision(
        package=records.package(kept),
        file=records.labels(paths[0]),
        others=tuple(records.package(one) for one in listers if one is not kept),
        holder=records.package(holder) if holder else None,
        files=tuple(map(records.labels, paths)),
        loses_gpu=holder not in (kept, None) and bool(re.search(r"^nvidia-|-gpu\b", kept.name)),
    )


def incomplete(records: Records) -> Iterator[tuple[Distribution, Incomplete]]:
    for distribution in records.all:
        files = distribution.native_files
        if gone := [path for path in files if not os.path.lexists(path)]:
            own = {path for path in files if ".libs/" not in path}
            is_gutted = distribution.name.startswith("nvidia-") or bool(own and own <= set(gone))
            if is_gutted and distribution.conda and not distribution.folder:
                is_gutted = not any("/site-packages/" in path for path in gone)  # pip's doing.
            labels = tuple(map(records.labels, sorted(gone, key=lambda path: path not in own)))
            package = records.package(distribution)
            yield (
                distribution,
                Incomplete(package=package, file=labels[0], files=labels, is_gutted=is_gutted),
            )


def _holder(listers: Sequence[Distribution], path: str) -> Distribution | None:
    with suppress(OSError):
        size = os.path.getsize(path)
        listed = {one: entry for one in listers if (entry := one.listed(path))}
        fitting = [one for one in listed if listed[one].size in (size, None)]
        if len(fitting) > 1:  # Only then: such a file can have hundreds of megabytes.
            digest = hashlib.sha256()
            with open(path, "rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
            fitting = [one for one in fitting if listed[one].sha256 == digest.hexdigest()]
        return next(iter(fitting), None)
    return None
