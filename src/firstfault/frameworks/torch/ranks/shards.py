"""Replay a `fully_shard` model on one rank: all gather the weights first, and then none talks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, structure
from firstfault.frameworks.torch.base.names import Names
from firstfault.watched import proc

# The weights, their gradients, and room for the gathering itself and for activations.
_COPIES_NEEDED = 4


def sharded_models(names: Names, parameters: list[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold these, in an order that is the same on every rank."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    firsts = {
        min(found): root
        for root in names.roots()
        if _sharded_in([root])
        and (found := [places[id(p)] for p in structure.parameters_in(root) if id(p) in places])
    }
    return [firsts[place] for place in sorted(firsts)]


def _sharded_in(models: list[nn.Module]) -> list[Any]:
    return [m for model in models for m in structure.modules_of(model) if private.is_sharded(m)]


def fits_whole(models: list[nn.Module], ranks_on_node: int) -> bool:
    weights = [parameter for model in models for parameter in structure.parameters_in(model)]
    if not weights or not all(map(private.can_pause, _sharded_in(models))):
        return False
    needed = _COPIES_NEEDED * sum(p.numel() * p.element_size() for p in weights)
    if torch.cuda.is_initialized():
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        return needed < free - torch.cuda.memory_allocated()
    return needed * ranks_on_node < proc.available_bytes()


@contextmanager
def gathered(models: list[nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Every rank must enter this. Gives each whole parameter, by the id of its shard."""
    shards = [structure.named_parameters(model) for model in models]
    with ExitStack() as undo:
        for module in _sharded_in(models):
            module.unshard()
            undo.callback(module.reshard)
            undo.enter_context(private.paused_sharding(module))
        yield {
            id(before[name]): whole
            for model, before in zip(models, shards, strict=True)
            for name, whole in structure.named_parameters(model).items()
        }
