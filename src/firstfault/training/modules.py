"""What a module holds, found without its methods: a subclass may shadow or override any of them."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

_DEEPEST = 64  # A cap against a module that holds itself; models nest about 10 deep.


def instances(kind: type) -> list[Any]:
    """By `type`: `isinstance` would ask each proxy and lazy module for its class.

    The rest must not be kept: PyTorch 2.9 warns when it frees a storage that was found this way.
    """
    return [item for item in gc.get_objects() if type.__subclasscheck__(kind, type(item))]


class Structure(Protocol):
    """Each adapter says what one module holds."""

    Tensor: Any
    Module: Any

    def children(self, module: Any, /) -> Mapping[str, Any]: ...

    def own_tensors(self, module: Any, /) -> Mapping[str, Mapping[str, Any]]:
        """By role: "parameter" and "buffer"."""

    def wrapped_by(self, module: Any, /) -> Any:
        """The model inside a wrapper that only compiles or distributes it; or None."""

    def named_modules(
        self, root: Any, *, repeats: bool = False, names_wrappers: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Parents first. With `repeats`, a shared one comes under each of its paths."""
        seen: set[int] = set()
        pending = [("", root)]
        while pending:
            path, module = pending.pop()
            if id(module) in seen and not (repeats and path.count(".") < _DEEPEST):
                continue
            seen.add(id(module))
            yield path, module
            inner = None if names_wrappers else self.wrapped_by(module)
            for name, child in reversed(list(self.children(module).items())):
                pending.append((path if child is inner else joined(path, name), child))

    def named_tensors(
        self, root: Any, *, buffers: bool = False, repeats: bool = True
    ) -> dict[str, Any]:
        """Its parameters, by their keys in its state. A tied one is there under each."""
        return {
            joined(path, name): tensor
            for path, module in self.named_modules(root, repeats=repeats)
            for role, tensors in self.own_tensors(module).items()
            for name, tensor in tensors.items()
            if tensor is not None and (buffers or role == "parameter")
        }

    def size_of(self, root: Any) -> int:
        return sum(1 for _ in self.named_modules(root, repeats=True))

    def outermost(self, modules: list[Any]) -> list[Any]:
        """Those that no other holds, wrappers aside."""
        parents = [module for module in modules if self.wrapped_by(module) is None]
        held = {id(child) for module in parents for child in self.children(module).values()}
        return [module for module in parents if id(module) not in held]


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
