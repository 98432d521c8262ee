"""The settings of modules, optimizers and schedulers as plain values. They hold no user's data."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from firstfault.storage.fingerprints import Settings
from firstfault.training.modules import Structure

_LONGEST = 8  # Items. A kernel size or a list of milestones has fewer; a longer list is data.
_LONGEST_WORD = 24  # Such as "gelu_pytorch_tanh".
_MOST_MODULES = 2048  # A cap on the file. A model of 70 billion weights has some 1,100.
_NOT_PLAIN = object()


def settings_in(values: Mapping[Any, Any], *, words: bool = False) -> Settings:
    """Numbers, switches and short lists of them. `words` is for a framework's own classes."""
    named = ((name, value) for name, value in values.items() if isinstance(name, str))
    found = ((name, _plain(value, words)) for name, value in named if name[:1] != "_")
    return {name: value for name, value in found if value is not _NOT_PLAIN}


def _plain(value: Any, words: bool) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int):
        return value
    if issubclass(kind, float):
        return float(value) if value - value == 0 else str(value)  # JSON has no infinity.
    if kind is str:
        return value if words and len(value) <= _LONGEST_WORD else _NOT_PLAIN
    if kind in (tuple, list) and len(value) <= _LONGEST:
        items = [_NOT_PLAIN if type(v) in (tuple, list) else _plain(v, words) for v in value]
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    return _NOT_PLAIN


def is_stock(thing: object) -> bool:
    return str(type(thing).__module__).partition(".")[0] in ("torch", "paddle")


def of_scheduler(scheduler: Any) -> Settings:
    own = vars(scheduler)
    function = next(iter(own.get("lr_lambdas") or ()), None)
    given = function.keywords if type(function) is functools.partial else {}
    milestones = {"milestones": sorted(own["milestones"])} if "milestones" in own else {}
    found = settings_in({**own, **given, **milestones}, words=is_stock(scheduler))
    return {"class": type(scheduler).__name__, **found}


def of_models(structure: Structure, models: Iterable[Any]) -> list[Settings]:
    """Each module, parents first."""
    roots = structure.outermost(list(models))
    named = (pair for r in roots for pair in structure.named_modules(r, names_wrappers=False))
    return [_of_module(structure, *pair) for pair in islice(named, _MOST_MODULES)]


def _of_module(structure: Structure, path: str, module: Any) -> Settings:
    held = structure.own_tensors(module)["parameter"]
    tensors = {name: tensor for name, tensor in held.items() if tensor is not None}
    # A class of the user's may keep anything in an attribute.
    kept = {name.lstrip("_"): v for name, v in vars(module).items() if is_stock(module)}
    kept.pop("full_name", None)  # Paddle numbers its layers.
    return {
        "name": path,
        "class": type(module).__name__,
        "package": str(type(module).__module__).partition(".")[0],
        "settings": {
            **{k: v for k, v in settings_in(kept, words=True).items() if v not in (None, [])},
            **{name: _form(tensor) for name, tensor in tensors.items()},
        },
    }


def _form(tensor: Any) -> str:
    try:
        return f"{str(tensor.dtype).rpartition('.')[2]}{list(tensor.shape)}"
    except RuntimeError:
        return "lazy"
