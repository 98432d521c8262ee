"""Where the program holds each tensor of a step's batch: in a variable, or in a loader's batch.

So a later batch can be found again at its update, even while the tape is paused.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import Tensor

from firstfault.findings import Location
from firstfault.frameworks.torch.audit.learning.lesson import Lesson, Tensors
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.program.loaders import Batch, Loaders, innermost
from firstfault.frameworks.torch.trace.script import Operation, Value
from firstfault.observations.learning import Field
from firstfault.training.names import is_public
from firstfault.watched import sites
from firstfault.watched.origins import Origins, Spot

Place = tuple[str, int | str | None]  # A variable, and a key or position in it.

_MOST_FIELDS = 16  # A longer tuple or dict is no batch.
_RECENT_BATCHES = 3  # Libraries fetch one or two ahead.


class Source(NamedTuple):
    """One field of a loader's batches."""

    back: int  # From the latest batch.
    field: int
    feed: int  # Tells two loaders apart.
    dataset: str
    shuffles: bool
    created_at: sites.Site | None


class Fields:
    def __init__(self, lesson: Lesson, loaders: Loaders) -> None:
        """At the lesson's own update."""
        self._lesson, self._loaders = lesson, loaders
        data = {*lesson.given, *(v for op in lesson.preparing for v in op.operands)}
        keys = {id(t): id(value.ref) for value in data if (t := value.ref()) is not None}
        self._variables = {keys[id(t)]: at for at, t in _variables().items() if id(t) in keys}
        self._sources: dict[int, Source] = {}
        for back, batch in enumerate(reversed(list(loaders.batches)[-_RECENT_BATCHES:]), 1):
            for value in data:
                if (field := batch.field_of(value.ref)) is not None:
                    self._sources[id(value.ref)] = _source(batch, back, field)

    def present(self) -> Tensors:
        """What the same variables and fields hold now."""
        held, batches = _variables(), self._loaders.batches
        found = {key: held.get(at) for key, at in self._variables.items()}
        for key, source in self._sources.items():
            refs = batches[-source.back].tensors if source.back <= len(batches) else []
            if found.get(key) is None and source.field < len(refs):
                found[key] = refs[source.field]()
        return {key: t for key, t in found.items() if t is not None and values.is_dense(t)}

    def source(self, value: Value) -> Source | None:
        return next(filter(None, (self._sources.get(id(v.ref)) for v in self._behind(value))), None)

    def batch(self, value: Value) -> Batch | None:
        source, batches = self.source(value), self._loaders.batches
        return batches[-source.back] if source and source.back <= len(batches) else None

    def describe(self, origins: Origins, value: Value) -> Field:
        from firstfault.training.learning import lines

        lesson, behind = self._lesson, self._behind(value)
        user = next(op for op in lesson.operations if value in op.operands)
        held = [*filter(None, (self._variables.get(id(v.ref)) for v in behind))]
        keyed = [f'{name}["{place}"]' for name, place in held if type(place) is str]
        names = [name for name, place in held if place is None]
        is_target = bool(lesson.goal and any(value is target for _, target in lesson.goal.pairs))
        own = (line for line in user.lines if lesson.site and line.code is lesson.site.code)
        used_at = next(own, user.lines[0] if user.lines else None)
        start: Spot | None = None
        if source := self.source(value):
            start = lines.of_loader(origins, source.created_at, source.dataset, source.field)
        elif names:
            start = lines.of_variable(origins, names[-1], lesson.site)
        return Field(
            name=next(iter([*names, *keyed]), None),
            is_target=is_target,
            trail=tuple(
                lines.field_trail(origins, start, source.field if source else int(is_target))
            ),
            used_at=sites.location_of(used_at),
        )

    def start(self, origins: Origins, value: Value) -> tuple[Spot, tuple[int, ...]] | None:
        """The expression that it comes from, and its place in that one's tuples."""
        from firstfault.training.learning import lines

        if source := self.source(value):
            call = source.created_at and origins.call_at(source.created_at, "DataLoader")
            return (call, (source.field,)) if call else None
        held = [*filter(None, (self._variables.get(id(v.ref)) for v in self._behind(value)))]
        spot = lines.of_variable(origins, held[-1][0], self._lesson.site) if held else None
        return spot and (spot, (held[-1][1],) if type(held[-1][1]) is int else ())

    def datasets(self) -> list[Any]:
        """Those that hold the latest batches' samples."""
        return [_dataset_of(batch) for batch in list(self._loaders.batches)[-_RECENT_BATCHES:]]

    def loader_at(self, value: Value) -> Location | None:
        source = self.source(value)
        return sites.location_of(source.created_at) if source else None

    def places(self) -> list[sites.Site | None]:
        return [source.created_at for source in self._sources.values()]

    def _behind(self, value: Value) -> list[Value]:
        """It, and what it was made from: the first operand of each operation."""
        chain = [value]
        for operation in reversed(self._lesson.preparing):
            if _makes(operation, chain[-1]):
                chain.append(operation.operands[0])
        return chain


def _makes(operation: Operation, value: Value) -> bool:
    return (
        value in operation.results
        and bool(operation.operands)
        and operation.operands[0] is not value
    )


def _dataset_of(batch: Batch) -> Any:
    dataset = batch.feed.dataset()
    if dataset is not None and batch.indices and type(batch.indices[0]) is int:
        return innermost(dataset, batch.indices[0])[0]
    return dataset


def _source(batch: Batch, back: int, field: int) -> Source:
    feed, dataset = batch.feed, _dataset_of(batch)
    name = feed.dataset_name if dataset is None else type(dataset).__name__
    return Source(back, field, id(feed), name, feed.shuffles, feed.created_at)


def _variables() -> dict[Place, Tensor]:
    """The user's tensors, by name and by place in a tuple or dict. A plain name comes last."""
    plain: dict[Place, Tensor] = {}
    packed: dict[Place, Tensor] = {}
    for frame in filter(sites.is_users, sites.frames_from(sys._getframe())):
        for name, value in [*sites.variables_of(frame).items(), *frame.f_globals.items()]:
            if type(value) is Tensor and is_public(name):
                plain.setdefault((name, None), value)
            elif (
                any(type(value) is kind for kind in (tuple, list, dict))
                and len(value) <= _MOST_FIELDS
            ):
                for place, part in list(value.items() if type(value) is dict else enumerate(value)):
                    if type(part) is Tensor and type(place) in (int, str) and is_public(name):
                        packed.setdefault((name, place), part)
    return packed | plain
