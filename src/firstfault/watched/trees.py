"""Find or change the tensors in arguments, results and batches. None of the user's code is run.

Containers are tuples, lists, dicts, their subclasses, dataclasses, and mappings that wrap a dict.
"""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

DEEPEST = 8  # A cap against cycles. A key-value cache among a call's arguments lies 5 deep.
_SCALARS = frozenset({int, float, bool, str, slice, type(None)})


def contents(value: Any, longest: int = sys.maxsize) -> Any:
    """What it holds, as a plain tuple, list or dict. Empty if that is more than `longest`."""
    kind = type(value)
    if kind is tuple or kind is list or kind is dict:
        return value if len(value) <= longest else ()
    if kind in _SCALARS:
        return ()
    if issubclass(kind, dict):
        return dict(dict.items(value)) if dict.__len__(value) <= longest else ()
    if issubclass(kind, tuple | list):
        base: Any = tuple if issubclass(kind, tuple) else list
        return list(base.__iter__(value)) if base.__len__(value) <= longest else ()
    if issubclass(kind, Mapping):  # Its own methods might load data.
        own = attributes(value)
        return contents(own.get(_name_of_dict(own)), longest)
    is_dataclass = any("__dataclass_fields__" in vars(base) for base in kind.__mro__)
    return attributes(value) if is_dataclass and not callable(value) else ()  # A model is no data.


def leaves(
    value: Any, kind: Any, depth: int = DEEPEST, opened: Callable[[Any], Any] = contents
) -> list[Any]:
    """The items of this type, in a fixed order."""
    if issubclass(type(value), kind):
        return [value]
    found, held = [], opened(value) if depth else ()
    for item in held.values() if type(held) is dict else held:
        if issubclass(type(item), kind):
            found.append(item)
        elif type(item) not in _SCALARS:
            found += leaves(item, kind, depth - 1, opened)
    return found


def mapped(value: Any, change: Callable[[Any], Any], kind: Any, depth: int = DEEPEST) -> Any:
    """With each item of this type changed, in copies of its containers."""
    if issubclass(type(value), kind):
        return change(value)
    if type(value) in _SCALARS or not depth:
        return value
    if type(value) in (tuple, list):
        return type(value)([mapped(item, change, kind, depth - 1) for item in value])
    if type(value) is dict:
        return {key: mapped(item, change, kind, depth - 1) for key, item in value.items()}
    if not leaves(held := contents(value), kind, depth):
        return value
    return _copy_with(value, held, mapped(held, change, kind, depth))


def _copy_with(value: Any, old: Any, new: Any) -> Any:
    kind = type(value)
    if issubclass(kind, tuple):  # One with `n_fields` is written in C, as what `topk` returns.
        return kind(new) if hasattr(kind, "n_fields") else tuple.__new__(kind, new)
    base: Any = next(base for base in (OrderedDict, dict, list, object) if issubclass(kind, base))
    copy, own = base.__new__(kind), attributes(value)
    if base is list:
        list.extend(copy, new)
    elif base is object:
        own |= {_name_of_dict(own): new} if issubclass(kind, Mapping) else new
    else:
        for key, item in new.items():
            base.__setitem__(copy, key, item)
            if key in own and own[key] is old[key]:  # As in Transformers' outputs.
                own[key] = item
    for name, item in own.items():
        object.__setattr__(copy, name, item)
    return copy


def attributes(value: Any) -> dict[str, Any]:
    slotted = [b for b in type(value).__mro__ if vars(b).get("__slots__") or b is defaultdict]
    members = (pair for base in slotted for pair in vars(base).items())
    found = {}
    for name in [name for name, member in members if type(member) is MemberDescriptorType]:
        with suppress(AttributeError):  # A slot that was never set.
            found[name] = object.__getattribute__(value, name)
    with suppress(AttributeError):
        found.update(dict.items(object.__getattribute__(value, "__dict__")))
    return found


def _name_of_dict(own: dict[str, Any]) -> str:
    """Where a mapping keeps its items: as a `UserDict` does, or else in its first dict."""
    names = (name for name in ("data", *own) if issubclass(type(own.get(name)), dict))
    return next(names, "")
