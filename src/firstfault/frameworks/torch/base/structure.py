"""What a module holds, found without its methods: a subclass may shadow or override any of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.base import private


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """In PyTorch's order, each once, however deep they are nested."""
    seen: set[int] = set()
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(private.children_of(module).items())
            pending += [(f"{path}.{name}" if path else name, child) for name, child in children]


def modules_of(root: nn.Module) -> Iterator[nn.Module]:
    return (module for _, module in named_modules(root))


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in private.tensors_of(module)["parameter"].items() if p is not None}


def named_parameters(root: nn.Module) -> dict[str, Tensor]:
    """A tied one is there under each of its names."""
    return {
        f"{path}.{name}" if path else name: parameter
        for path, module in named_modules(root)
        for name, parameter in own_parameters(module).items()
    }


def parameters_in(root: nn.Module) -> list[Tensor]:
    held = (p for module in modules_of(root) for p in own_parameters(module).values())
    return list({id(parameter): parameter for parameter in held}.values())


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for p in parameters if (gradient := p.grad) is not None]


def has_parameters(root: nn.Module) -> bool:
    return any(map(own_parameters, modules_of(root)))


def is_all_stock(root: nn.Module) -> bool:
    """Whether calling it runs nothing but PyTorch's own code, or TorchScript."""
    return not private.has_global_hooks() and all(map(_is_stock, modules_of(root)))


def _is_stock(module: nn.Module) -> bool:
    if private.has_hooks(module) or private.is_compiled(module):
        return False
    if isinstance(module, torch.jit.ScriptModule):
        return True
    kind = type(module).__module__
    functions = (value for value in vars(module).values() if callable(value))
    return (
        kind.startswith("torch.nn.modules.")
        and "forward" not in vars(module)
        and all(str(getattr(f, "__module__", "")).startswith("torch") for f in functions)
    )
