"""What the source says of a setting. A read of a plain dict or an attribute leaves no trace."""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from typing import Any

from firstfault.findings import Location
from firstfault.watched import sites
from firstfault.watched.source_file import SourceFile, Unpastable, name_of

_OPTIMIZER_OR_GROUP = re.compile(r"optim|group|(^|_)(opt|p?g)($|_)", re.IGNORECASE)


class Mentions:
    """Where the file that built something names a key or an attribute.

    The source only supplies a line for a finding, or a reason to stay silent.
    """

    def __init__(self, site: sites.Site | None) -> None:
        self._file = site.code.co_filename if site else ""
        self._nodes: list[Any] = []
        with suppress(Unpastable):
            self._nodes = list(SourceFile(self._file).nodes())

    def setting(self, name: str) -> Location | None:
        """The first line that gives this key or attribute a value."""
        lines = set()
        for node in self._nodes:
            if isinstance(node, ast.Dict):
                lines |= {key.lineno for key in node.keys if key and _is_text(key, name)}
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store) and _is_field(node, name)
            if is_stored or _holder(node, name, ("setattr",)):
                lines.add(node.lineno)
        return sites.locate(self._file, min(lines)) if lines else None

    def reads(self, name: str) -> bool:
        """Whether it takes this from an optimizer or a group, and not from its own settings."""
        for node in self._nodes:
            holder = _holder(node, name, ("get", "pop", "getattr"))
            if isinstance(getattr(node, "ctx", None), ast.Load) and _is_field(node, name):
                holder = node.value
            while isinstance(holder, ast.Subscript):
                holder = holder.value
            if holder and _OPTIMIZER_OR_GROUP.search(name_of(holder) or ""):
                return True
        return False

    def is_only_assigned(self, line: int) -> bool:
        """Whether this line gives a value a name that nothing reads."""
        for node in self._nodes:
            if isinstance(node, ast.Assign) and node.lineno <= line <= (node.end_lineno or 0):
                names = {name_of(target) for target in node.targets}
                loads = (n for n in self._nodes if isinstance(getattr(n, "ctx", None), ast.Load))
                return None not in names and names.isdisjoint(map(name_of, loads))
        return False


def _is_text(node: Any, text: str) -> bool:
    return isinstance(node, ast.Constant) and node.value == text


def _holder(node: Any, name: str, functions: tuple[str, ...]) -> Any:
    """The `x` of a call such as `x.get("name")` or `getattr(x, "name")`."""
    if not (isinstance(node, ast.Call) and name_of(node.func) in functions):
        return None
    is_named = any(_is_text(given, name) for given in node.args[:2])
    return getattr(node.func, "value", node.args[0]) if is_named else None


def _is_field(node: Any, name: str) -> bool:
    if isinstance(node, ast.Subscript):
        return _is_text(node.slice, name)
    return isinstance(node, ast.Attribute) and node.attr == name
