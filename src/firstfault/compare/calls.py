"""A model's inputs and outputs, whichever framework's tensors they hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from firstfault.compare.alignment.windows import frame_between
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError
from firstfault.watched.trees import DEEPEST, contents, mapped

Inputs = TypeVar("Inputs", bound="Call")


@dataclass(frozen=True)
class Call:
    """A model's inputs."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    KIND: ClassVar[Any]  # The type of its tensors.

    @classmethod
    def of(cls: type[Inputs], inputs: Any) -> Inputs:
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        if isinstance(inputs, cls.KIND):
            return cls((inputs,), {})
        if isinstance(inputs, tuple | list):
            return cls(tuple(inputs), {})
        raise UsageError(f"inputs must be a tuple or dict of tensors, not {type(inputs).__name__}")

    def map(self: Inputs, change: Callable[[Any], Any]) -> Inputs:
        return self.to(type(self), change)

    def to(self, kind: type[Inputs], change: Callable[[Any], Any]) -> Inputs:
        return kind(*mapped([self.args, dict(self.kwargs)], change, self.KIND))

    def tensors(self) -> dict[str, Any]:
        named = {**{f"input {n}": a for n, a in enumerate(self.args)}, **self.kwargs}
        return flattened(named, self.KIND, "")

    def fed(
        self: Inputs,
        wanted: Mapping[str, Array],
        as_array: Callable[[Any], Array],
        like: Callable[[Any, Array], Any],
    ) -> Inputs:
        """The reference's inputs in the places, types and layouts that these, a port's, have."""
        own = self.tensors()
        is_slice = frame_between(wanted, {name: as_array(t) for name, t in own.items()})
        if is_slice or len(own) != len(wanted):
            return self
        order = own if own.keys() == wanted.keys() else wanted
        given = {id(tensor): wanted[name] for name, tensor in zip(order, own.values(), strict=True)}

        def chosen(tensor: Any) -> Any:
            if id(tensor) not in given:
                return tensor
            values, fitted = as_array(tensor), like(tensor, given[id(tensor)])
            is_rearranged = np.array_equal(np.sort(values, None), np.sort(as_array(fitted), None))
            is_listed = any(
                other.shape == values.shape
                and np.array_equal(as_array(like(tensor, other)), values)
                for other in wanted.values()
            )
            return tensor if is_rearranged or is_listed else fitted

        return self.map(chosen)


def flattened(value: Any, kind: Any, name: str = "output", depth: int = DEEPEST) -> dict[str, Any]:
    """Every tensor of that kind in a structure, by its path."""
    if isinstance(value, kind):
        return {name: value}
    held = contents(value) if depth else ()
    if type(held) is dict:
        prefix = "" if name in ("", "output") else f"{name}."
        parts = [(f"{prefix}{key}", item) for key, item in held.items()]
    else:
        parts = [(f"{name}[{n}]", item) for n, item in enumerate(held)]
    return {p: t for key, item in parts for p, t in flattened(item, kind, key, depth - 1).items()}
