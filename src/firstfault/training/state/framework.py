"""What each adapter tells the code that saves and restores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, Protocol

from firstfault.storage.tensor_file import Stored

State = dict[str, Any]
_DEEPEST = 64


class Unsavable(Exception):
    """Its message says why, to the user."""


class Framework(Protocol):
    NAME: str
    STATE_FILE: str
    SUFFIX: str  # Of its own files.
    Tensor: Any
    Module: Any
    Optimizer: Any
    Loader: Any
    Scheduler: Any
    Scaler: Any

    def unwrapped(self, value: Any) -> Any:
        """The model or optimizer inside a wrapper that only compiles or distributes it."""

    def children(self, module: Any) -> Mapping[str, Any]: ...

    def own_parameters(self, module: Any) -> Mapping[str, Any]: ...

    def own_buffers(self, module: Any) -> Mapping[str, Any]: ...

    def groups(self, optimizer: Any) -> list[list[Any]]: ...

    def is_frozen(self, parameter: Any) -> bool: ...

    def has_gradient(self, parameter: Any) -> bool: ...

    def has_nan(self, tensor: Any) -> bool: ...

    def shape(self, tensor: Any) -> list[int] | None:
        """None while it is still to be found out."""

    def address(self, tensor: Any) -> int: ...

    def size(self, tensor: Any) -> int:
        """In bytes."""

    def is_storable(self, value: Any) -> bool:
        """In a safetensors file."""

    def checksums(self, tensors: list[Any]) -> list[str]:
        """Of each one's bytes, on any device."""

    def write_tensors(self, tensors: State, file: BinaryIO) -> None: ...

    def tensor(self, stored: Stored) -> Any: ...

    def overwrite(self, tensor: Any, contents: Any) -> None: ...

    def dump(self, value: Any, file: BinaryIO) -> None: ...

    def load(self, path: str) -> Any: ...

    def module_state(self, module: Any) -> State: ...

    def set_module_state(self, module: Any, state: State) -> None: ...

    def settings(self, optimizer: Any) -> State:
        """The small part of its state, which a program changes between updates."""

    def set_optimizer_state(self, optimizer: Any, state: State | None, settings: State) -> None:
        """`settings` are the later, and may be empty."""

    def group_sizes(self, state: State) -> list[int] | None: ...

    def random_state(self) -> State: ...

    def set_random_state(self, state: State) -> None: ...

    def has_workers(self, loader: Any) -> bool:
        """That outlive an epoch. Starting them draws a random number."""

    def rank(self) -> int: ...

    def sharded_models(self, folder: str) -> list[str]: ...

    def sharded_loading(
        self, folder: str, objects: Mapping[str, tuple[str, Any]]
    ) -> Callable[[], None]:
        """Checks that each, given with its name, fits what has its key. Returns what loads them."""


def submodules(framework: Framework, module: Any) -> Iterator[tuple[str, Any]]:
    """Itself too, each with the prefix of its keys. A module may shadow `parameters` and such."""
    pending = [("", module)]
    while pending:
        prefix, current = pending.pop()
        yield prefix, current
        if prefix.count(".") < _DEEPEST:
            children = reversed(list(framework.children(current).items()))
            pending += [(f"{prefix}{name}.", child) for name, child in children]


def parameters_in(framework: Framework, module: Any, *, buffers: bool = False) -> State:
    holders = [framework.own_parameters, *([framework.own_buffers] if buffers else [])]
    return {
        prefix + name: tensor
        for prefix, part in submodules(framework, module)
        for holder in holders
        for name, tensor in holder(part).items()
        if tensor is not None
    }


def loader_of_state(value: Any) -> str | None:
    """The method that takes what `state_dict` gives, if it has both."""
    names = {name for kind in type(value).__mro__ for name in vars(kind)}
    methods = names & {"load_state_dict", "set_state_dict"} if "state_dict" in names else ()
    return min(methods, default=None)
