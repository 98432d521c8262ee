"""The user's names for PyTorch's modules and tensors."""

from __future__ import annotations

from torch import Tensor

from firstfault.frameworks.torch.base import private, structure, values
from firstfault.training import names
from firstfault.training.modules import instances
from firstfault.training.names import Named

__all__ = ["Named", "Names", "find_names", "instances", "labels"]


class Names(names.Names):
    STRUCTURE = structure.TorchStructure()

    def _memory_of(self, tensor: Tensor) -> tuple[int, int] | None:
        local = values.dense(tensor)
        if local is None:
            return None
        return private.storage_key(local), int(local.storage_offset()) * local.element_size()


find_names = Names


def labels(names: Names, parameters: list[Tensor]) -> tuple[str, ...]:
    return tuple(names.label(p) or f"a tensor of shape {list(p.shape)}" for p in parameters)
