"""What a Python package's source says about the native files that it loads. It is never run."""

from __future__ import annotations

import ast
import heapq
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property

from firstfault.doctor.names import stem
from firstfault.doctor.packages import listing, read_text

_LOADERS = ("CDLL", "PyDLL", "LoadLibrary", "load_library", "load_op_library", "dlopen")
_LISTS_FILES = re.compile(r"glob\(|listdir\(|iterdir\(|scandir\(|walk\(|\.files\b")
_MOST_FILES = 5000
_MOST_PARSED = 400
_LOAD = ""  # Stands for a call that loads a library, among the names of imported modules.


class Reach(IntEnum):
    """How surely importing the package gets to a statement."""

    GUARDED = 0  # The package goes on if it fails.
    CONDITIONAL = 1
    ALWAYS = 2


class Package:
    def __init__(self, site: str, name: str) -> None:
        self.site, self.name = site, name
        self._folder = os.path.join(site, name)
        self._texts: dict[str, str] = {}
        self._loads: dict[str, Reach] = {}

    @property
    def has_source(self) -> bool:
        return os.path.isfile(f"{self._folder}/__init__.py") or bool(self._files)

    def mentions(self, word: str, near: str | None = None) -> bool:
        pattern = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)")
        texts = map(self._text, itertools.chain(self._above(near) if near else (), self._files))
        return any(word in text and pattern.search(text) for text in texts)

    def numbers(self, module: str) -> bool:
        """Whether it fills in the number of this name, to try one build for each release."""
        base = module.rstrip("0123456789")
        return base != module and any(f"{base}{{" in self._text(file) for file in self._files)

    def loaders_of(self, library: str) -> list[str]:
        """Modules on the way down to a library that name it, and load libraries."""
        name = os.path.basename(library).partition(".so")[0] + ".so"
        return [
            file
            for file in self._above(library)
            if name in self._text(file) and self._calls_loader(file)
        ]

    def preloads(self, library: str, only_above: str | None = None) -> bool:
        """Whether it loads libraries, and names this one or lists a folder for them."""
        files = list(self._above(only_above)) if only_above else self._files
        loaders = [file for file in files if self._calls_loader(file)]
        if any(_LISTS_FILES.search(self._text(file)) for file in loaders):
            return True
        base = stem(library)
        name = re.compile(rf"""{re.escape(base)}\b|["']{re.escape(base[3:])}["']""", re.IGNORECASE)
        return bool(loaders) and any(name.search(self._text(file)) for file in files)

    def reach_of_module(self, path: str) -> Reach | None:
        return self._reach.get(self.module_name(path))

    def reach_of_load(self, file: str) -> Reach | None:
        """Of the surest call in this module that loads a library."""
        return self._loads.get(self.module_name(file)) if self._reach else None

    @cached_property
    def _reach(self) -> dict[str, Reach]:
        """Each module's surest chain of imports from the package's own `__init__`."""
        reach: dict[str, Reach] = {}
        pending = [(-Reach.ALWAYS, 0, self.name)]
        order = itertools.count(1)
        parsed = 0
        while pending:
            level, _, module = heapq.heappop(pending)
            if module in reach:
                continue
            reach[module] = Reach(-level)
            file = self._source_of(module)
            if file is None or parsed >= _MOST_PARSED:
                continue
            parsed += 1
            base = module if file.endswith("/__init__.py") else module.rpartition(".")[0]
            for target, how in _references(self._text(file), base):
                how = min(how, reach[module])
                if target == _LOAD:
                    self._loads[module] = max(how, self._loads.get(module, how))
                elif target.partition(".")[0] == self.name:
                    for parent in itertools.accumulate(target.split("."), "{}.{}".format):
                        heapq.heappush(pending, (-how, next(order), parent))
        return reach

    @cached_property
    def _files(self) -> list[str]:
        found = (
            os.path.join(folder, name)
            for folder, _, names in os.walk(self._folder)
            for name in names
            if name.endswith(".py")
        )
        return list(itertools.islice(found, _MOST_FILES))

    def _above(self, path: str) -> Iterator[str]:
        folder = os.path.dirname(path)
        folders = [self._folder]
        while folder.startswith(self._folder + "/"):
            folders.append(folder)
            folder = os.path.dirname(folder)
        for folder in folders:
            yield from (f"{folder}/{name}" for name in listing(folder) if name.endswith(".py"))

    def _calls_loader(self, file: str) -> bool:
        text = self._text(file)
        return any(f"{loader}(" in text for loader in _LOADERS)

    def module_name(self, path: str) -> str:
        *folders, name = os.path.relpath(path, self.site).split("/")
        return ".".join([*folders, name.partition(".")[0]]).removesuffix(".__init__")

    def _source_of(self, module: str) -> str | None:
        path = os.path.join(self.site, *module.split("."))
        return next(filter(os.path.isfile, [f"{path}/__init__.py", f"{path}.py"]), None)

    def _text(self, file: str) -> str:
        if file not in self._texts:
            self._texts[file] = read_text(file)
        return self._texts[file]


def _references(source: str, package: str) -> list[tuple[str, Reach]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of their escape sequences, say.
            tree = ast.parse(source)
        return list(_Walker(tree, package).references())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


class _Walker:
    """Finds imports and library loads. A function counts as run where the module calls it."""

    def __init__(self, tree: ast.Module, package: str) -> None:
        self._tree, self._package = tree, package
        self._uncalled = {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef)}

    def references(self) -> Iterator[tuple[str, Reach]]:
        for statement in self._tree.body:
            if not isinstance(statement, ast.FunctionDef):
                yield from self._visit(statement, Reach.ALWAYS)
        while self._uncalled:
            yield from self._visit(self._uncalled.popitem()[1], Reach.CONDITIONAL)

    def _visit(self, node: ast.AST, reach: Reach) -> Iterator[tuple[str, Reach]]:
        inner = reach
        if isinstance(node, ast.Import):
            yield from ((alias.name, reach) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = self._absolute("." * node.level + (node.module or ""))
            yield from ((f"{module}.{alias.name}", reach) for alias in node.names)
        elif isinstance(node, ast.Call):
            yield from self._call(node, reach)
        elif _swallows_errors(node):
            inner = Reach.GUARDED
        elif isinstance(
            node, ast.If | ast.IfExp | ast.FunctionDef | ast.Lambda | ast.ExceptHandler
        ):
            inner = min(reach, Reach.CONDITIONAL)
        for child in ast.iter_child_nodes(node):
            yield from self._visit(child, inner)

    def _call(self, call: ast.Call, reach: Reach) -> Iterator[tuple[str, Reach]]:
        name = _called(call)
        first = getattr(call.args[0], "value", None) if call.args else None
        if isinstance(call.func, ast.Name) and name in self._uncalled:
            for statement in self._uncalled.pop(name).body:
                yield from self._visit(statement, reach)
        elif name in _LOADERS:
            yield _LOAD, reach
        elif name == "import_module" and isinstance(first, str) and first:
            yield self._absolute(first), reach

    def _absolute(self, module: str) -> str:
        name = module.lstrip(".")
        levels = len(module) - len(name)
        base = self._package.rsplit(".", levels - 1)[0] if levels else ""
        return ".".join(filter(None, [base, name]))


def _swallows_errors(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        calls = (item.context_expr for item in node.items)
        return any(isinstance(call, ast.Call) and _called(call) == "suppress" for call in calls)
    return isinstance(node, ast.Try) and any(
        not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers
    )


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
