"""The keys and shapes of a model, and of what was given to it."""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, structure
from firstfault.frameworks.torch.diagnose.loading.state_keys import Shapes
from firstfault.watched import forms


def states_in(given: Any) -> Iterator[tuple[str, str | None, Any]]:
    """What may have been meant: an expression for it, its key in a dict, and its entries."""
    held = given.items() if isinstance(given, dict) else [(None, given)]
    for key, value in held:
        template = "STATE" if key is None else f'STATE["{key}"]'
        if type(value) is MethodType and value.__name__ == "state_dict":
            template, value = f"{template}()", value.__self__
        elif isinstance(value, nn.Module):
            template += ".state_dict()"
        if isinstance(value, nn.Module):
            yield template, key, _tensors_of(value)
        elif isinstance(value, dict) and type(key) is str:
            yield template, key, value


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """As its `state_dict` has them, unless the class changes that."""
    passing = private.unsaved_buffers
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in structure.named_modules(model, repeats=True)
        for tensors in private.tensors_of(module).values()
        for name, tensor in tensors.items()
        if tensor is not None and name not in passing(module)
    }


def shapes_of(model: nn.Module) -> Shapes:
    return shapes_in(_tensors_of(model))


def shapes_in(state: Any) -> Shapes:
    def shape(value: Any) -> Any:
        return forms.form_of(value).shape if isinstance(value, Tensor) else None

    return {str(key): shape(value) for key, value in state.items()}
