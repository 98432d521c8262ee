"""A checksum of any value that a statement reads. None of the user's code is run."""

from __future__ import annotations

import gc
import numbers
import zlib
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from firstfault.training.state.randomness import is_generator
from firstfault.watched import checksums, sites, trees

_DEEPEST = 6  # From a loader to its data set's table of arrays.
_MOST_ITEMS = 4096  # Of one value. A longer list is sampled evenly.
_BYTES_PER_ITEM = 4096  # They take as long to hash as an item takes to visit.
_LARGEST_ARRAY = 2**26
_PLAIN = (int, float, bool, str, bytes, complex, range, slice, type(None))
_OPAQUE = (type, ModuleType, BuiltinFunctionType, FrameType, GeneratorType)

# A checksum and a size in bytes, for the framework's own objects.
Special = Callable[[Any], "tuple[int | None, int] | None"]


class Digester:
    def __init__(self) -> None:
        self.special: Special = lambda value: None
        self.work = 0  # Items so far.
        self._until = 0
        self._open: set[int] = set()

    def digest(self, value: Any) -> int | None:
        """None for what holds no data."""
        self._until = self.work + _MOST_ITEMS
        try:
            return self._of(value, _DEEPEST)
        except Exception:  # An object that is half made, or changes under us.
            return None
        finally:
            self._open.clear()

    def _of(self, value: Any, depth: int) -> int | None:
        kind = type(value)
        self.work += 1
        if kind in _PLAIN:
            return checksums.of_text(repr(value))
        if (found := self.special(value)) is not None:
            self.work += found[1] // _BYTES_PER_ITEM
            return found[0]
        if is_generator(value):
            return checksums.of_host_generator(value)
        if kind.__module__ == "numpy" and hasattr(kind, "tobytes"):
            return self._of_array(value, depth)
        if issubclass(kind, _OPAQUE) or not depth or id(value) in self._open:
            return None
        self._open.add(id(value))
        if kind is FunctionType:
            return self._of_function(value, depth)
        if issubclass(kind, set | frozenset):
            return self._in_order(list(set.__iter__(value)) if kind is set else [*value], depth)
        held = trees.contents(value) if issubclass(kind, dict | list | tuple) else None
        if type(held) is dict:
            # The names of layers are no data, and the words of a vocabulary are.
            pairs = [(k, v) if type(v) in _PLAIN else v for k, v in _spaced([*held.items()])]
            return self._in_order(pairs, depth)
        if held is not None:
            return self._in_order(held, depth)
        # Attributes may be renamed or reordered. A class written in C shows what it holds to gc.
        parts = [*trees.attributes(value).values()] or gc.get_referents(value)
        return checksums.in_any_order(self._each(parts, depth))

    def _each(self, items: Any, depth: int) -> list[int]:
        found = (self._of(item, depth - 1) for item in _spaced(items) if self.work < self._until)
        return [number for number in found if number is not None]

    def _in_order(self, items: Any, depth: int) -> int:
        return checksums.of_numbers([len(items), *self._each(items, depth)])

    def _of_array(self, array: Any, depth: int) -> int:
        if array.nbytes > _LARGEST_ARRAY:
            array = array[:: 1 + array.nbytes // _LARGEST_ARRAY]
        if array.dtype.hasobject:
            return self._in_order(array.reshape(-1).tolist(), depth)
        self.work += array.nbytes // _BYTES_PER_ITEM
        return zlib.crc32(array.tobytes())  # As of a tensor with the same elements.

    def _of_function(self, function: FunctionType, depth: int) -> int | None:
        """A lambda's body is not traced, so its constants stand for it."""
        code = function.__code__
        if code.co_name != "<lambda>" or sites.owner(code.co_filename) != sites.USER:
            return None
        named = (function.__globals__.get(name) for name in code.co_names)
        plain = [value for value in (*code.co_consts, *named) if type(value) in _PLAIN]
        return self._in_order([code.co_code, *plain], depth)


def _spaced(items: Any) -> Any:
    return items[:: 1 + 2 * len(items) // _MOST_ITEMS]


def kind_of(value: Any) -> str | None:
    """Those that a diff treats apart."""
    if is_generator(value):
        return "generator"
    if issubclass(type(value), numbers.Number | str):
        return "number"
    return "set" if type(value) in (set, frozenset) else None
