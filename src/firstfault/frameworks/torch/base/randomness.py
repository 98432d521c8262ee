"""The random generators of a PyTorch program."""

from __future__ import annotations

import random
import sys
import zlib
from typing import Any

import torch

from firstfault.training.state.randomness import (
    States,
    is_generator,
    plain,
    restore,
    save,
    state_of,
)

__all__ = ["States", "is_generator", "restore", "save"]


def framework_generators() -> list[Any]:
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


def host_generators() -> list[Any]:
    """Python's and NumPy's. These are slow to save, so the tape saves them only where used."""
    numpy_random = sys.modules.get("numpy.random")
    return [random, numpy_random] if hasattr(numpy_random, "get_state") else [random]


def global_generators() -> dict[str, Any]:
    names = ("torch's global generator", "`random`", "`np.random`")
    return dict(zip(names, [torch.default_generator, *host_generators()], strict=False))


def fingerprint(generator: Any) -> int:
    """Equal, in any process, for equal states."""
    state = state_of(generator)
    numbers = state.tolist() if isinstance(state, torch.Tensor) else plain(state)
    return zlib.crc32(repr(numbers).encode())


def save_for(generator: torch.Generator | None) -> States:
    """Before a call that draws from this generator or, with None, from the default ones."""
    if generator is None:
        if torch.cuda.is_initialized():
            return save(framework_generators())
        generator = torch.default_generator
    return [(generator, generator.get_state())]


def host_generators_moved(states: States) -> list[Any]:
    return [g for g, state in states if plain(state_of(g)) != plain(state)]
