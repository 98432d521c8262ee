"""A call's arguments, with each tensor replaced by a weak reference.

Python hands out one plain weak reference per object, so the reference's identity names the tensor
even after it has died.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Ref = weakref.ref[Any]

ATOMS = frozenset(
    {int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size, type}
)
# Caps on the time and memory of one call's record. What lies past them is held as it is.
_DEEPEST = 5
_LONGEST = 4096
_MOST_ATTRIBUTES = 64
_FEW = 16  # A longer list that begins with a number or a text is taken to hold only such.
_LARGEST_COPIED_BYTES = 2**16  # Of an array; a larger one is only referred to.


class Missing(Exception):
    """An argument that the tape no longer holds."""


class Weak(NamedTuple):
    """A module. Holding it would keep a deleted model's memory."""

    ref: Ref


class _Frozen(NamedTuple):
    """An object with tensors in it, such as a key-value cache, as it was before the call."""

    kind: Any
    attributes: Any
    items: Any


class _Packed(NamedTuple):
    kind: Any
    parts: Any


def encode(value: Any, refer: Callable[[Tensor], Ref], depth: int = 0) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if issubclass(kind, Tensor):
        return refer(value)
    if kind is tuple or kind is list:
        is_data = len(value) > _FEW and type(value[0]) in ATOMS
        if is_data or depth > _DEEPEST or len(value) > _LONGEST:
            return _Packed(None, value)
        return kind(
            [item if type(item) in ATOMS else encode(item, refer, depth + 1) for item in value]
        )
    if depth > _DEEPEST:
        return _Packed(None, value)
    if kind is dict and len(value) <= _LONGEST:
        return {key: encode(item, refer, depth + 1) for key, item in value.items()}
    if kind is slice:
        return _Packed(slice, encode((value.start, value.stop, value.step), refer, depth + 1))
    if issubclass(kind, torch.nn.Module):
        return Weak(weakref.ref(value))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _Packed(kind, encode(tuple(value), refer, depth + 1))
    if kind.__name__ == "ndarray":
        is_small = value.nbytes <= _LARGEST_COPIED_BYTES
        return _Packed(None, value.copy()) if is_small else Weak(weakref.ref(value))
    return _freeze(value, refer, depth)


def _freeze(value: Any, refer: Callable[[Tensor], Ref], depth: int) -> Any:
    kind = type(value)
    rebuildable = kind.__new__ in (object.__new__, dict.__new__, OrderedDict.__new__)
    if not rebuildable or not kind.__dictoffset__ or hasattr(kind, "__del__"):
        return _Packed(None, value)
    attributes = object.__getattribute__(value, "__dict__")
    if len(attributes) > _MOST_ATTRIBUTES:
        return _Packed(None, value)
    items = dict(dict.items(value)) if issubclass(kind, dict) else None
    return _Frozen(
        kind, encode(dict(attributes), refer, depth + 1), encode(items, refer, depth + 1)
    )


def decode(value: Any, resolve: Callable[[Ref], Tensor]) -> Any:
    kind = type(value)
    if kind is weakref.ref:
        return resolve(value)
    if kind is tuple or kind is list:
        return kind([decode(item, resolve) for item in value])
    if kind is dict:
        return {key: decode(item, resolve) for key, item in value.items()}
    if kind is Weak:
        if (alive := value.ref()) is None:
            raise Missing
        return alive
    if kind is _Packed:
        if value.kind is None:
            return value.parts
        parts = decode(value.parts, resolve)
        return slice(*parts) if value.kind is slice else tuple.__new__(value.kind, parts)
    if kind is _Frozen:
        thawed = value.kind.__new__(value.kind)
        vars(thawed).update(decode(value.attributes, resolve))
        container: Any = OrderedDict if issubclass(value.kind, OrderedDict) else dict
        for key, item in (decode(value.items, resolve) or {}).items():
            container.__setitem__(thawed, key, item)
        return thawed
    return value


def refs_in(value: Any) -> list[Ref]:
    """The tensors of an encoded value, in the order in which they were met."""
    kind = type(value)
    if kind is weakref.ref:
        return [value]
    if kind is _Packed:
        return [] if value.kind is None else refs_in(value.parts)
    if kind is _Frozen:
        return refs_in([value.attributes, value.items])
    items = value.values() if kind is dict else value if kind in (tuple, list) else ()
    found = []
    for item in items:
        if type(item) is weakref.ref:
            found.append(item)
        elif type(item) not in ATOMS:
            found += refs_in(item)
    return found


def modules_in(args: Any) -> list[torch.nn.Module]:
    """The live modules among a call's arguments, encoded or not."""
    found: list[Any] = [arg.ref() if type(arg) is Weak else arg for arg in args]
    return [arg for arg in found if issubclass(type(arg), torch.nn.Module)]
