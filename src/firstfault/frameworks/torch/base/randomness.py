"""Save and restore random generators of every kind."""

from __future__ import annotations

import random
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import torch

States = list[tuple[Any, Any]]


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
    state = _state_of(generator)
    plain = state.tolist() if isinstance(state, torch.Tensor) else _comparable(state)
    return zlib.crc32(repr(plain).encode())


def is_generator(value: object) -> bool:
    kind = type(value)
    if kind in (torch.Generator, random.Random):
        return True
    return kind.__name__ in ("Generator", "RandomState") and kind.__module__.startswith("numpy.")


def save(generators: Iterable[Any]) -> States:
    return [(generator, _state_of(generator)) for generator in generators]


def save_for(generator: torch.Generator | None) -> States:
    """Before a call that draws from this generator or, with None, from the default ones."""
    if generator is None:
        if torch.cuda.is_initialized():
            return [(g, g.get_state()) for g in framework_generators()]
        generator = torch.default_generator
    return [(generator, generator.get_state())]


def restore(states: States) -> None:
    for generator, state in states:
        if hasattr(generator, "set_state"):
            generator.set_state(state)
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.bit_generator.state = state


def host_generators_moved(states: States) -> list[Any]:
    return [g for g, state in states if _comparable(_state_of(g)) != _comparable(state)]


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "get_state"):
        return generator.get_state()
    return generator.getstate() if hasattr(generator, "getstate") else generator.bit_generator.state


def _comparable(state: Any) -> Any:
    parts = state.values() if isinstance(state, dict) else state
    return [
        part.tobytes()
        if hasattr(part, "tobytes")
        else _comparable(part)
        if type(part) is dict
        else part
        for part in parts
    ]
