"""A file's dynamic symbols, and how to look one up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

VERSION_MASK = 0x7FFF
_UNDEFINED, _GLOBAL = 0, 1
_LONGEST_NUMBER = 4000  # Python refuses to parse more digits at once.


class GnuHash(NamedTuple):
    first: int  # Symbols before this one are not in the table.
    buckets: memoryview
    chain: memoryview


class SymbolTable:
    def __init__(
        self, strings: bytes, table: bytes, versions: bytes, index: GnuHash | None
    ) -> None:
        rows = memoryview(table)
        self._strings, self._index = strings, index
        self._offsets, self._sections = rows.cast("I")[::6], rows.cast("H")[3::12]
        self._bindings = rows[4::24]
        self._asked = 0
        self._versions = memoryview(versions or bytes(2 * len(self))).cast("H")

    def __len__(self) -> int:
        return len(self._offsets)

    def name(self, place: int) -> bytes:
        offset = self._offsets[place]
        return self._strings[offset : self._strings.find(0, offset)]

    def version(self, place: int) -> int:
        return self._versions[place] & VERSION_MASK

    def undefined(self) -> list[int]:
        """The places of those that are not weak."""
        sections, places, at = self._sections.tobytes(), [], -1
        while (at := sections.find(b"\0\0", at + 1)) >= 0:
            if at % 2 == 0 and self._bindings[at // 2] >> 4 == _GLOBAL:
                places.append(at // 2)
        return places

    def defined_names(self) -> Iterator[bytes]:
        return iter(self._by_name)

    def finder(self, count: int) -> Callable[[bytes], list[int] | None]:
        """For that many names. After more than it has, reading them all is cheaper."""
        self._asked += count
        return self._by_name.get if self._asked > len(self) else self.versions_of

    def versions_of(self, name: bytes) -> list[int]:
        """One for each definition. The loader's own index spares reading every name."""
        if self._index is None:
            return self._by_name.get(name, [])
        first, buckets, chain = self._index
        wanted = gnu_hash(name)
        at = buckets[wanted % len(buckets)] - first
        found = []
        while 0 <= at < len(chain):
            stored = chain[at]
            if stored | 1 == wanted | 1:
                place = first + at
                if self._sections[place] != _UNDEFINED and self.name(place) == name:
                    found.append(self.version(place))
            at = -1 if stored & 1 else at + 1
        return found

    @functools.cached_property
    def _by_name(self) -> dict[bytes, list[int]]:
        versions: dict[bytes, list[int]] = {}
        for place, section in enumerate(self._sections):
            if section != _UNDEFINED:
                versions.setdefault(self.name(place), []).append(self.version(place))
        return versions


@functools.lru_cache(maxsize=2**16)
def gnu_hash(name: bytes) -> int:
    """`hash * 33 + byte`, from 5381: a number in base 33, which `int` reads at C speed."""
    value = 5381
    for start in range(0, len(name), _LONGEST_NUMBER):
        digits = name[start : start + _LONGEST_NUMBER].hex()
        value *= 33 ** (len(digits) // 2)
        value = (value + 16 * int(digits[::2], 33) + int(digits[1::2], 33)) & 0xFFFFFFFF
    return value
