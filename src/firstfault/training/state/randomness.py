"""Save and restore random generators of every kind: for a replay, and in a checkpoint."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from firstfault.training.state.framework import Framework, State
from firstfault.training.state.variables import is_a

States = list[tuple[Any, Any]]
_LOADER = "loader"


def is_generator(value: object) -> bool:
    kind = type(value)
    if kind.__name__ in ("Generator", "RandomState"):
        return kind.__module__.partition(".")[0] in ("numpy", "torch")
    return kind is random.Random


def state_of(generator: Any) -> Any:
    if type(generator).__name__ == "RandomState":
        return generator.get_state(legacy=False)
    if hasattr(generator, "get_state"):
        return generator.get_state()
    return generator.getstate() if hasattr(generator, "getstate") else generator.bit_generator.state


def save(generators: Iterable[Any]) -> States:
    return [(generator, state_of(generator)) for generator in generators]


def restore(states: States) -> None:
    for generator, state in states:
        if hasattr(generator, "set_state"):
            generator.set_state(state)
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.bit_generator.state = state


def plain(state: Any) -> Any:
    """With lists for NumPy's arrays: it can be compared, and any restricted unpickler opens it."""
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    if isinstance(state, tuple) and type(state[0]) is str:  # NumPy's. Python's holds no array.
        return tuple(map(plain, state))
    return state.tolist() if type(state).__module__ == "numpy" else state


def is_source(framework: Framework, value: Any) -> bool:
    return is_generator(value) or is_a(value, framework.Loader)


def take(framework: Framework, sources: Mapping[str, Any]) -> State:
    """Of the global generators, and of these generators and loaders."""
    state = {**framework.random_state(), "python_rng": random.getstate()}
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and isinstance(legacy := numpy_random.get_state(), tuple):
        state["numpy_rng"] = plain(legacy)
    own = state["generators"] = {}
    for name, source in sources.items():
        kind = _kind(framework, source)
        value = framework.has_workers(source) if kind == _LOADER else plain(state_of(source))
        own[name] = kind, value
    return state


def put_back(framework: Framework, state: State, sources: Mapping[str, Any]) -> None:
    own = [
        (kind, sources[name], value)
        for name, (kind, value) in state.get("generators", {}).items()
        if name in sources and _kind(framework, sources[name]) == kind
    ]
    for kind, loader, had_workers in own:
        if kind == _LOADER and had_workers and not framework.has_workers(loader):
            iter(loader)
    restore([(source, value) for kind, source, value in own if kind != _LOADER])
    framework.set_random_state(state)
    random.setstate(state["python_rng"])
    if "numpy_rng" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy_rng"])


def _kind(framework: Framework, source: Any) -> str:
    if is_a(source, framework.Loader):
        return _LOADER
    kind = type(getattr(source, "bit_generator", source))
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
