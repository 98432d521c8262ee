"""The user's names for layers and tensors. Built only when there is something to describe."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from paddle import Tensor, nn

from firstfault.frameworks.paddle.base import private
from firstfault.watched import sites

_DEEPEST = 64


class Named(NamedTuple):
    name: str
    layer: Any
    attribute: str

    @property
    def is_buffer(self) -> bool:
        return private.is_buffer(self.layer, self.attribute)


class Names:
    def __init__(self, frames: Iterable[FrameType] | None = None) -> None:
        self.frames = sites.frames_to_keep(frames or sites.frames_from(sys._getframe(1)))
        self._variables: dict[int, tuple[str, Any]] = {}
        for frame in filter(sites.is_users, self.frames):
            for name, value in {**frame.f_globals, **sites.variables_of(frame)}.items():
                if name != "self" and name.isidentifier() and name[0] != "_":
                    self._variables.setdefault(id(value), (name, value))
        # By `type`: `isinstance` would ask each proxy and lazy module for its class.
        layers = [item for item in gc.get_objects() if issubclass(type(item), nn.Layer)]
        held = {id(child) for layer in layers for child in private.children(layer).values()}
        self.roots = sorted(
            (layer for layer in layers if id(layer) not in held),
            key=lambda root: (self.variable(root) is None, -sum(1 for _ in walk(root))),
        )
        self._paths: dict[int, str] = {}
        self._tensors: dict[int, Named] = {}
        for root in self.roots:
            self._index(root)

    def variable(self, value: object) -> str | None:
        return self._variables.get(id(value), (None,))[0]

    def layer(self, layer: Any) -> str:
        return self._paths.get(id(layer)) or type(layer).__name__

    def tensor(self, tensor: Tensor) -> Named | None:
        return self._tensors.get(id(tensor))

    def label(self, tensor: Tensor) -> str | None:
        named = self.tensor(tensor)
        return named.name if named else self.variable(tensor)

    def labels(self, parameters: Iterable[Tensor]) -> tuple[str, ...]:
        return tuple(self.label(parameter) or parameter.name for parameter in parameters)

    def _index(self, root: Any) -> None:
        root_name = self.variable(root) or type(root).__name__
        for steps, layer in walk(root):
            is_clear = steps and not steps[0][0].isdecimal()  # "0.weight" alone would say little.
            path = ".".join(steps if is_clear else (root_name, *steps))
            path = self._paths.setdefault(id(layer), path)
            for attribute, tensor in private.tensors_of(layer).items():
                if issubclass(type(tensor), Tensor):
                    named = Named(f"{path}.{attribute}", layer, attribute)
                    self._tensors.setdefault(id(tensor), named)


def walk(layer: Any, steps: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield steps, layer
    if len(steps) < _DEEPEST:
        for name, child in private.children(layer).items():
            yield from walk(child, (*steps, name))
