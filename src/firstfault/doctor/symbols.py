"""Symbols and symbol versions that a load leaves undefined."""

from __future__ import annotations

import ctypes
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from firstfault.doctor.elf import Elf, Symbol
from firstfault.doctor.loader import Load, Loaded
from firstfault.doctor.names import is_compiler_runtime
from firstfault.doctor.probing import in_child
from firstfault.observations.library import Route

_CXX11 = re.compile(r"std::__cxx11::|\[abi:cxx11\]")
_OLD_STRING = "std::basic_string<char, std::char_traits<char>, std::allocator<char> >"
_LENGTH = re.compile(rb"\d+")
_MOST_COMPARED = 200


class Binder:
    def __init__(self) -> None:
        self._left: dict[tuple[Elf, ...], list[Symbol]] = {}

    def undefined(self, library: Loaded, load: Load) -> list[Symbol]:
        """Most are met by a direct dependency, which is the same from load to load."""
        key = (library.elf, *(needed.elf for needed in library.needs.values()))
        if key not in self._left:
            by_version: dict[str | None, list[Symbol]] = defaultdict(list)
            for symbol in library.elf.imports:
                by_version[symbol[1]].append(symbol)
            for provider in sorted(key[1:], key=lambda elf: -len(elf.strings)):
                for version in by_version.keys() & {None, *provider.versions_defined.values()}:
                    by_version[version] = provider.lacks(by_version[version])
            self._left[key] = [symbol for left in by_version.values() for symbol in left]
        symbols = self._left[key]
        if symbols:
            for other in (*load.process.shared_scope, *load.root.closure()):
                symbols = symbols if other is library else other.elf.lacks(symbols)
        return symbols


def absent_versions(library: Loaded) -> dict[str, list[str]]:
    """By the name of the dependency. One without any versions only draws a warning."""
    absent: dict[str, list[str]] = {}
    for name, version, is_weak in library.elf.versions_needed.values():
        defined = library.needs[name].elf.versions_defined if name in library.needs else None
        if defined and not is_weak and version not in defined.values():
            absent.setdefault(name, []).append(version)
    return {name: sorted(versions, key=version_order) for name, versions in absent.items()}


def version_order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)]


def newest_like(version: str, provider: Elf) -> str | None:
    series = re.split(r"\d", version, maxsplit=1)[0]
    defined = [v for index, v in provider.versions_defined.items() if index > 1] or [
        *provider.versions_defined.values()
    ]
    same = [v for v in defined if re.match(rf"{re.escape(series)}\d", v)]
    return max(same, key=version_order, default=None)


def likely_provider(library: Loaded, symbol: Symbol) -> Loaded | None:
    """The dependency that its version names, that has its namespace, that gives it nothing, or
    that is its only one besides the system's."""
    name, version = symbol
    for file, needed, _ in library.elf.versions_needed.values():
        if needed == version:
            return library.needs.get(file)
    others = [other for other in library.needs.values() if not is_compiler_runtime(other.name)]
    prefix = _namespace(name)
    scores = {
        other: sum(export.startswith(prefix) for export in other.elf.exported_names)
        for other in (others if prefix else ())
    }
    if any(scores.values()):
        return max(scores, key=lambda other: scores[other])
    imports = library.elf.imports
    unused = (other for other in others if len(other.elf.lacks(imports)) == len(imports))
    is_alone = len(others) == 1 and others[0].route not in (Route.CACHE, Route.DEFAULT)
    return next(unused, others[0] if is_alone else None)


def lookalikes(name: bytes, provider: Elf) -> list[bytes]:
    """Exported C++ functions of the same qualified name."""
    prefix = _qualified(name)
    if not prefix or prefix not in provider.strings:
        return []
    return [export for export in provider.exported_names if export.startswith(prefix)][
        :_MOST_COMPARED
    ]


def differ_in_string_abi(wanted: str, offered: str) -> bool:
    def neutral(text: str) -> str:
        text = _CXX11.sub(lambda found: "std::" if found[0].startswith("std") else "", text)
        return text.replace(_OLD_STRING, "std::string").replace(" ", "")

    return uses_cxx11(wanted) != uses_cxx11(offered) and neutral(wanted) == neutral(offered)


def uses_cxx11(demangled: str) -> bool:
    return bool(_CXX11.search(demangled))


def demangle(names: Sequence[bytes], runtimes: Sequence[str]) -> list[str]:
    """With the system's C++ runtime, in a child: loaded here, it would shadow a probe's own."""
    plain = [os.fsdecode(name) for name in names]
    if not runtimes or not any(name.startswith(b"_Z") for name in names):
        return plain
    answer = in_child(lambda: _demangle(names, runtimes), limit_s=10).answer
    return answer or plain


def _demangle(names: Sequence[bytes], runtimes: Sequence[str]) -> list[str]:
    function = ctypes.CDLL(runtimes[0])["__cxa_demangle"]
    function.restype = ctypes.c_char_p
    readable = (name.startswith(b"_Z") and function(name, None, None, None) for name in names)
    return [os.fsdecode(text or name) for text, name in zip(readable, names, strict=True)]


def _namespace(name: bytes) -> bytes:
    """`_ZN3c10` of a C++ name, `cublas` or `ssl_` of a C one."""
    if name.startswith(b"_Z"):
        length = _LENGTH.search(name)
        return name[: length.end() + int(length[0][:4])] if length else b""
    word = re.match(rb"_*[A-Za-z][a-z0-9]{2,}(?=[A-Z])|_*[A-Za-z0-9]{2,}_", name)
    return word[0] if word else b""


def _qualified(name: bytes) -> bytes:
    """A mangled name up to its tags and parameters."""
    start = re.match(rb"_Z(NK?)?(?=\d)", name)
    if start is None:
        return b""
    end = start.end()
    while length := _LENGTH.match(name, end):
        end = length.end() + int(length[0][:4])
        if not start[1]:
            break
    return name[:end]
