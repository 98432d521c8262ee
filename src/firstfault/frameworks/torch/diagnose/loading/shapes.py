"""A state whose tensors have other shapes than the model's."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from firstfault.findings import Edit
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.diagnose import sizes
from firstfault.frameworks.torch.diagnose.loading import state_keys
from firstfault.frameworks.torch.diagnose.loading.call import LoadCall
from firstfault.frameworks.torch.diagnose.loading.state_keys import Shapes
from firstfault.frameworks.torch.diagnose.loading.states import shapes_of
from firstfault.frameworks.torch.diagnose.samples import in_fork
from firstfault.observations.loading import (
    Load,
    OtherSize,
)
from firstfault.watched import trees
from firstfault.watched.expressions import UNKNOWN
from firstfault.watched.origins import Spot
from firstfault.watched.source_file import name_of

_MOST_SETTINGS = 64  # A larger dict is data, such as a vocabulary, and no configuration.
_COUNTING = re.compile(r"\b(len|max|nunique|size)\(|\.shape\b")


def other_size(at: LoadCall, load: Load, model: nn.Module, saved: Shapes, own: Shapes) -> OtherSize:
    key, *others = resized = state_keys.resized(saved, own)
    (path, _, name), old, new = key.rpartition("."), saved[key] or (), own[key] or ()
    module = dict(structure.named_modules(model, repeats=True))[path]
    axes = [n for n in range(len(new)) if len(old) == len(new) and old[n] != new[n]]
    last = list(structure.named_parameters(model))[-1:]
    is_last = {other.rpartition(".")[0] for other in (*resized, *last)} == {path}
    seen = OtherSize(
        load=load,
        key=key,
        layer=type(module).__name__,
        saved=old,
        own=new,
        others=tuple(others),
        fitting=at.fitting(saved),
        axis=axes[0] if axes else None,
        is_head=is_last and axes == [0] and isinstance(module, nn.Linear | nn.Conv2d),
    )
    if seen.axis is None:
        return seen
    origins, config = at.origins, vars(model).get("config")
    trail, factor = sizes.sizing(origins, at.parameters, module, name, seen.axis, config)
    wanted, size = old[seen.axis] // factor, new[seen.axis] // factor
    built = at.building(model)
    resizing = ["resize_token_embeddings"] if isinstance(module, nn.Embedding) else []
    twins = [call for call in origins.calls(type(model).__name__) if call != built]
    seen = replace(
        seen,
        load=at.changed(load, *resizing, layer=path, but=trail),
        trail=tuple(map(Spot.link, trail)),
        wanted=wanted,
        is_computed=any(_COUNTING.search(ast.unparse(spot.node)) for spot in trail),
        kept_as=_kept_beside(at, wanted),
        twin_at=twins[0].location() if built and len(twins) == 1 else None,
    )
    argument = next((s for s in trail if built and s.node in _arguments(built.node)), None)
    if built and argument and name_of(built.node) == type(model).__name__:
        rebuild = partial(_fits_rebuilt, at, model, built, argument.node, wanted, saved)
        if in_fork(at.replayer, rebuild) and (source := origins.sources.file(built.file)):
            change = source.change(argument.node, str(wanted))
            seen = replace(seen, fits_with=" ".join(source.changed(built.node, [change]).split()))
            return replace(seen, edits=_resizing(at, trail[trail.index(argument) :], size, wanted))
    return seen


def _fits_rebuilt(
    at: LoadCall, model: nn.Module, call: Spot, argument: Any, size: int, saved: Shapes
) -> bool:
    def value(node: Any) -> Any:
        return size if node is argument else at.origins.value(Spot(call.file, node))

    args = [value(node) for node in call.node.args]
    kwargs = {keyword.arg: value(keyword.value) for keyword in call.node.keywords}
    if None in kwargs or any(given is UNKNOWN for given in (*args, *kwargs.values())):
        return False
    with torch.device("meta"):
        return state_keys.fits(saved, shapes_of(type(model)(*args, **kwargs)))


def _resizing(at: LoadCall, trail: list[Spot], size: int, wanted: int) -> tuple[Edit, ...]:
    """Only a number in the constructor's own call: a variable may serve other lines too."""
    source, node = at.origins.sources.file(trail[0].file), trail[0].node
    if source and isinstance(node, ast.Constant) and node.value == size:
        return (source.replacing([source.change(node, str(wanted))]),)
    return ()


def _kept_beside(at: LoadCall, size: int) -> str | None:
    """The weights are one entry of a dict, and another has the size that they were made for."""
    for file, node, _ in at.back(at.given) if at.given else ():
        whole = (
            at.origins.value(Spot(file, node.value)) if isinstance(node, ast.Subscript) else None
        )
        for path, value in _entries(whole):
            is_sized = isinstance(value, list | dict | tuple) and len(value) == size
            is_sized = is_sized and not trees.leaves(value, Tensor)
            if (type(value) is int and value == size) or is_sized:
                return ast.unparse(node.value) + "".join(f"[{key!r}]" for key in path)
    return None


def _arguments(call: Any) -> list[Any]:
    return [*call.args, *(k.value for k in call.keywords)] if isinstance(call, ast.Call) else []


def _entries(whole: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Two levels, as in `checkpoint["config"]["width"]`."""
    for key, value in whole.items() if isinstance(whole, dict) else ():
        yield (key,), value
        inner = value.items() if isinstance(value, dict) and len(value) <= _MOST_SETTINGS else ()
        yield from (((key, name), item) for name, item in inner)
