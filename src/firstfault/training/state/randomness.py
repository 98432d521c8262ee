"""The random state: the global generators, and those that the program's variables lead to."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

from firstfault.training.state.framework import Framework, State
from firstfault.training.state.variables import is_a


def is_source(framework: Framework, value: Any) -> bool:
    """A generator, or a loader."""
    kind = type(value)
    if kind.__name__ in ("Generator", "RandomState"):
        return kind.__module__.partition(".")[0] in ("numpy", "torch")
    return kind is random.Random or is_a(value, framework.Loader)


def take(framework: Framework, sources: Mapping[str, Any]) -> State:
    """In plain types, which any restricted unpickler opens."""
    state = {**framework.random_state(), "python_rng": random.getstate()}
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and isinstance(legacy := numpy_random.get_state(), tuple):
        state["numpy_rng"] = _plain(legacy)
    own = {name: (_kind(framework, s), _state_of(framework, s)) for name, s in sources.items()}
    return {**state, "generators": own}


def put_back(framework: Framework, state: State, sources: Mapping[str, Any]) -> None:
    saved = state.get("generators", {}).items()
    own = [
        (kind, sources[name], value)
        for name, (kind, value) in saved
        if name in sources and _kind(framework, sources[name]) == kind
    ]
    for kind, loader, had_workers in own:
        if kind == "loader" and had_workers and not framework.has_workers(loader):
            iter(loader)
    for kind, source, value in own:
        if hasattr(source, "bit_generator"):
            source.bit_generator.state = value
        elif kind != "loader":
            (source.setstate if type(source) is random.Random else source.set_state)(value)
    framework.set_random_state(state)
    random.setstate(state["python_rng"])
    if "numpy_rng" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy_rng"])


def _kind(framework: Framework, source: Any) -> str:
    if is_a(source, framework.Loader):
        return "loader"
    kind = type(getattr(source, "bit_generator", source))
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _state_of(framework: Framework, source: Any) -> Any:
    if is_a(source, framework.Loader):
        return framework.has_workers(source)
    if hasattr(source, "bit_generator"):
        return _plain(source.bit_generator.state)
    if type(source).__name__ == "RandomState":
        return _plain(source.get_state(legacy=False))
    return source.getstate() if type(source) is random.Random else source.get_state()


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return tuple(map(_plain, state))
    return state.tolist() if hasattr(state, "tolist") else state
