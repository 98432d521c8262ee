"""What an adapter tells the code that saves and restores modules and optimizers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, Protocol

from firstfault.storage.tensor_file import Entry, Stored
from firstfault.training.modules import Structure

State = dict[str, Any]


class Framework(Structure, Protocol):
    """The methods at the end have defaults, for a framework that lacks the feature."""

    NAME: str
    STATE_FILE: str
    SUFFIX: str  # Of its own files.
    TENSOR_FORMAT: str  # As safetensors calls the framework.
    RANK_VARIABLE: str
    Optimizer: Any
    Loader: Any
    Scheduler: Any
    Scaler: Any

    def groups(self, optimizer: Any) -> list[list[Any]]: ...

    def is_frozen(self, parameter: Any) -> bool: ...

    def has_nan(self, tensor: Any) -> bool: ...

    def shape(self, tensor: Any) -> list[int] | None:
        """None while it is still to be found out."""

    def address(self, tensor: Any) -> int: ...

    def is_storable(self, value: Any, /) -> bool:
        """In a safetensors file."""

    def checksums(self, tensors: list[Any]) -> list[str]:
        """Of each one's bytes, on any device."""

    def entry(self, tensor: Any) -> Entry: ...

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

    def random_state(self) -> State: ...

    def set_random_state(self, state: State) -> None: ...

    def unwrapped(self, value: Any) -> Any:
        """The model or optimizer inside wrappers that only compile or distribute it."""
        inner = self.wrapped_by(value) if issubclass(type(value), self.Module) else None
        return value if inner is None else self.unwrapped(inner)

    def has_gradient(self, parameter: Any) -> bool:
        """False where that does not show that it was trained."""
        return False

    def has_workers(self, loader: Any) -> bool:
        """That outlive an epoch. Starting them draws a random number."""
        return False

    def rank(self) -> int:
        """A spawned process may learn its rank only after its imports."""
        rank = os.environ.get(self.RANK_VARIABLE, "")
        return int(rank) if rank.isdecimal() else 0

    def sharded_models(self, folder: str) -> list[str]:
        raise ValueError(f"{folder} holds PyTorch's shards")

    def sharded_loading(
        self, folder: str, given: Mapping[str, tuple[str, Any]]
    ) -> Callable[[], None]:
        """Checks that each, given with its name, fits what has its key. Returns what loads them."""
        raise ValueError(f"{folder} holds PyTorch's shards")


def loader_of_state(value: Any) -> str | None:
    """The method that takes what `state_dict` gives, if it has both."""
    names = {name for kind in type(value).__mro__ for name in vars(kind)}
    methods = names & {"load_state_dict", "set_state_dict"} if "state_dict" in names else ()
    return min(methods, default=None)
