"""Which packages, and which of the user's files, this process has loaded."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from firstfault.watched import sites
from firstfault.watched.file_events import Ours

_MOST_FILES = 512  # A cap on time; a large research repository loads a few hundred.


def version_of(name: str) -> str | None:
    """Of a package that has been imported. None of its code is run: it may be a lazy module."""
    own = _variables_of(sys.modules.get(name))
    version, file = own.get("__version__"), own.get("__file__")
    if isinstance(version, str):
        return str(version)
    if not isinstance(file, str):
        return None
    folder = os.path.dirname(file)
    site = os.path.dirname(folder) if "__path__" in own else folder
    found = (_installed_in(place).get(name.lower()) for place in (site, *sys.path))
    return next(filter(None, found), None)


@cache
def _installed_in(folder: str) -> dict[str, str]:
    names: list[str] = []
    with suppress(OSError, TypeError), Ours():
        names = os.listdir(folder)
    stems = (name.removesuffix(".dist-info") for name in names if name.endswith(".dist-info"))
    return {name.lower(): version for name, _, version in (s.partition("-") for s in stems)}


def packages() -> dict[str, str]:
    names = (name for name, file in _files() if "." not in name and not _is_standard(name, file))
    return {name: version for name in sorted(names) if (version := version_of(name))}


def sources(more: Iterable[str] = ()) -> dict[str, str]:
    """A checksum of each file's text."""
    loaded = {*(file for _, file in _files()), *more}
    own = sorted(f for f in loaded if f.endswith(".py") and sites.owner(f) == sites.USER)
    found = {}
    for path in filter(os.path.isabs, own[:_MOST_FILES]):
        with suppress(OSError), Ours(), open(path, "rb") as file:
            text = file.read().replace(b"\r\n", b"\n")
            found[sites.shown(path)] = f"{zlib.crc32(text):08x}"
    return found


def _is_standard(name: str, file: str) -> bool:
    return name in sys.stdlib_module_names or name[:1] == "_" or file.startswith(sites.OURS)


def _files() -> list[tuple[str, str]]:
    named = ((name, _variables_of(one).get("__file__")) for name, one in list(sys.modules.items()))
    return [(name, file) for name, file in named if isinstance(file, str)]


def _variables_of(module: object) -> dict[str, Any]:
    """Past a lazy module's own look-up, which would load it."""
    with suppress(AttributeError):
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    return {}
