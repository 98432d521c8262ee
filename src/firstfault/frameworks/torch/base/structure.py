"""What PyTorch's modules and optimizers hold, found without their methods."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.base import private
from firstfault.training.modules import Structure


class TorchStructure(Structure):
    Tensor, Module = Tensor, nn.Module
    children = staticmethod(private.children_of)
    own_tensors = staticmethod(private.tensors_of)
    wrapped_by = staticmethod(private.wrapped_by)


named_modules = TorchStructure().named_modules
named_parameters = partial(TorchStructure().named_tensors, repeats=False)


def modules_of(root: nn.Module) -> Iterator[nn.Module]:
    return (module for _, module in named_modules(root))


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in private.tensors_of(module)["parameter"].items() if p is not None}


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
