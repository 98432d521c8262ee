"""The user's names for modules and tensors. Built only when there is a fault to describe."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, values
from firstfault.watched import sites

_MOST_MODULE_DEPTH = 64


class Named(NamedTuple):
    role: str  # "parameter", "buffer" or "attribute"
    name: str
    module: nn.Module
    attribute: str
    tensor: Tensor


def instances(kind: type) -> list[Any]:
    """By `type`: `isinstance` would ask each proxy and lazy module for its class.

    The rest must not be kept: PyTorch 2.9 warns when it frees a storage that was found this way.
    """
    return [item for item in gc.get_objects() if type.__subclasscheck__(kind, type(item))]


class Names:
    def __init__(self, frames: Iterable[FrameType]) -> None:
        self.frames = sites.frames_to_keep(frames)
        self.variables: list[tuple[str, Any]] = []
        for frame in filter(sites.is_users, self.frames):
            scopes = (sites.variables_of(frame), frame.f_globals)
            self.variables += [pair for scope in scopes for pair in list(scope.items())]
        self.variables = [
            (n, v) for n, v in self.variables if n != "self" and n.isidentifier() and n[0] != "_"
        ]
        self.modules: list[nn.Module] = instances(nn.Module)
        self._paths: dict[int, str] = {}
        self._tensors: dict[int, list[Named]] = {}
        for root in self.roots():
            self._index(root)

    def module(self, module: nn.Module) -> str:
        if id(module) not in self._paths:
            self._index(module)
        return self._paths[id(module)]

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self._paths

    def tensor(self, tensor: Tensor) -> Named | None:
        local = values.dense(tensor)
        if local is None:
            return None
        # Some layers keep all their weights in one block of memory.
        sharing = self._tensors.get(private.storage_key(local), [])
        same = (
            n
            for n in sharing
            if (own := values.dense(n.tensor)) is not None and own.data_ptr() == local.data_ptr()
        )
        return next(same, sharing[0] if sharing else None)

    def variable(self, value: object) -> str | None:
        return next((name for name, other in self.variables if other is value), None)

    def label(self, tensor: Tensor) -> str | None:
        named = self.tensor(tensor)
        return named.name if named else self.variable(tensor)

    def roots(self) -> list[nn.Module]:
        """Those with a variable first, then the largest. Wrappers add nothing to a name."""
        parents = [module for module in self.modules if private.wrapped_by(module) is None]
        children = {
            id(child) for module in parents for child in private.children_of(module).values()
        }
        roots = [module for module in parents if id(module) not in children]
        return sorted(
            roots, key=lambda m: (self.variable(m) is None, -sum(1 for _ in _walk(m, "")))
        )

    def _index(self, root: nn.Module) -> None:
        wrappers = (module for module in self.modules if private.wrapped_by(module) is root)
        variables = map(self.variable, [root, *wrappers])
        root_name = next(filter(None, variables), type(root).__name__)
        for path, module in _walk(root, ""):
            if id(module) in self._paths:
                continue
            # "0.weight" alone would say little.
            shown = (
                path
                if path[:1].isalpha() or path[:1] == "_"
                else ".".join(filter(None, [root_name, path]))
            )
            self._paths[id(module)] = shown
            holders = {**private.tensors_of(module), "attribute": vars(module)}
            for role, holder in holders.items():
                for attribute, tensor in list(holder.items()):
                    if (
                        issubclass(type(tensor), Tensor)
                        and (local := values.dense(tensor)) is not None
                    ):
                        named = Named(role, f"{shown}.{attribute}", module, attribute, tensor)
                        self._tensors.setdefault(private.storage_key(local), []).append(named)


def _walk(module: nn.Module, path: str, depth: int = 0) -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    if depth < _MOST_MODULE_DEPTH:
        inner = private.wrapped_by(module)
        for name, child in private.children_of(module).items():
            step = path if child is inner else f"{path}.{name}" if path else name
            yield from _walk(child, step, depth + 1)


def find_names() -> Names:
    """Walks the heap, so call it only for a finding."""
    return Names(sites.frames_from(sys._getframe()))


def labels(names: Names, parameters: list[Tensor]) -> tuple[str, ...]:
    return tuple(names.label(p) or f"a tensor of shape {list(p.shape)}" for p in parameters)
