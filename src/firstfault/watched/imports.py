"""Act once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def when_imported(name: str, act: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that ends the wait."""
    finder = Finder(name, act)
    if name in sys.modules:
        act()
    else:
        sys.meta_path.insert(0, finder)
    return finder.withdraw


class Finder:
    def __init__(self, name: str, act: Callable[[], None]) -> None:
        self._name = name
        self._act = act

    def withdraw(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        loader = spec.loader if spec else None
        if loader is None or isinstance(loader, type) or not hasattr(loader, "__dict__"):
            return spec
        execute = loader.exec_module

        # Set on the instance, so that the module keeps the loader that it would have had.
        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._act()

        vars(loader)["exec_module"] = exec_module
        return spec
