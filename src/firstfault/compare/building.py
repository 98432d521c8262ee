"""Call the function that gives a model, before its framework is known."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from firstfault.compare.job import backend, failure
from firstfault.compare.targets import Form, Target
from firstfault.errors import UsageError

_MODEL_TYPES = {"torch": "Module", "paddle": "Layer"}  # In each framework's `nn`.


def built(target: Target, modules: dict[Path, ModuleType]) -> Target:
    """For a function or an object, one whose value is `(model, inputs)`; inputs may be None."""
    if target.form not in (Form.FUNCTION, Form.OBJECT):
        return target
    is_in_file = target.form is Form.FUNCTION
    value = _function(target, modules) if is_in_file else target.value
    name = target.name if is_in_file else "the subject"
    if callable(value) and not _framework_of(value):
        try:
            with _seeded():
                value = value()
        except (Exception, SystemExit) as error:
            raise failure(name, error) from error
    if _framework_of(value):
        value = value, None
    if not (isinstance(value, tuple | list) and len(value) == 2 and _framework_of(value[0])):
        raise UsageError(
            f"{name} must give (model, inputs) with a torch.nn.Module or a paddle.nn.Layer, "
            f"not {type(value).__name__}"
        )
    return replace(target, form=Form.OBJECT, value=value)


def is_paddle(target: Target) -> bool:
    """For a target that has been built."""
    return target.form is Form.OBJECT and _framework_of(target.value[0]) == "paddle"


def _framework_of(model: Any) -> str | None:
    loaded = ((name, sys.modules.get(f"{name}.nn"), kind) for name, kind in _MODEL_TYPES.items())
    return next(
        (name for name, nn, kind in loaded if nn and isinstance(model, getattr(nn, kind))), None
    )


@contextmanager
def _seeded() -> Iterator[None]:
    """So that two builders which set no seed draw the same numbers."""
    with ExitStack() as stack:
        if importlib.util.find_spec("torch"):
            stack.enter_context(backend("torch.running").seeded())
        if sys.modules.get("paddle"):
            stack.enter_context(backend("paddle.running").seeded())
        yield


def _function(target: Target, modules: dict[Path, ModuleType]) -> Any:
    assert target.path
    path, function = target.path.resolve(), target.name.rpartition(":")[2]
    if path not in modules:
        modules[path] = _imported(path, target.path)
    builder = getattr(modules[path], function, None)
    if not callable(builder):
        own = [
            name
            for name, value in vars(modules[path]).items()
            if inspect.isfunction(value) and value.__module__ == modules[path].__name__
        ]
        raise UsageError(
            f"{target.path} has no function `{function}`; it has {', '.join(own) or 'none'}"
        )
    return builder


def _imported(path: Path, shown: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_firstfault_subject_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # As for a script, and for imports that it makes later.
        sys.path.insert(0, str(path.parent))
    arguments, sys.argv = sys.argv, [str(shown)]
    try:
        with _seeded():
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise failure(f"importing {shown}", error) from error
    finally:
        sys.argv = arguments
    return module
