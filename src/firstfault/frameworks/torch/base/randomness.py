"""The random generators of a PyTorch program."""

from __future__ import annotations

import random
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from firstfault.frameworks.torch.base import device
from firstfault.training.state import randomness
from firstfault.training.state.randomness import States, is_generator, plain, save, state_of

__all__ = ["States", "is_generator", "save"]


def framework_generators() -> list[Any]:
    """The host's and every device's: one call of a model may draw on several."""
    return [torch.default_generator, *device.generators]


def restore(states: States) -> None:
    randomness.restore([(device.for_setting(generator), state) for generator, state in states])


def sparing(module: torch.nn.Module) -> AbstractContextManager[None]:
    """While this module is run again: keep it from a random state that `restore` cannot reach."""
    draws = isinstance(module, torch.nn.RNNBase) and module.dropout and module.num_layers > 1
    return device.without_cudnn() if draws and device.started else nullcontext()


def host_generators() -> list[Any]:
    """Python's and NumPy's. These are slow to save, so the tape saves them only where used."""
    numpy_random = sys.modules.get("numpy.random")
    return [random, numpy_random] if hasattr(numpy_random, "get_state") else [random]


def global_generators() -> dict[str, Any]:
    names = ("torch's global generator", "`random`", "`np.random`")
    return dict(zip(names, [torch.default_generator, *host_generators()], strict=False))


def save_for(generator: torch.Generator | None) -> States:
    """Before a call that draws from this generator or, with None, from the default ones."""
    if generator is None:
        if device.generators and not device.is_capturing():  # Then they refuse to tell.
            return save(framework_generators())
        generator = torch.default_generator
    return [(generator, generator.get_state())]


def host_generators_moved(states: States) -> list[Any]:
    return [g for g, state in states if plain(state_of(g)) != plain(state)]
