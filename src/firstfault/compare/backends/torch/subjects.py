"""Load a PyTorch subject, and the inputs that a user gives for it."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from firstfault.compare import input_files
from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.job import one_line
from firstfault.errors import UsageError


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    call: Call | None  # Its own input.
    read: Callable[[Path], Call | None] = lambda path: None  # For text, sound and pictures.

    def call_for(self, given: Any) -> Call:
        if given is None:
            if self.call is None:
                raise UsageError("the model comes with no input; give one with --input")
            return self.call
        if not isinstance(given, Path):
            return Call.of(running.mapped(given, torch.tensor, np.ndarray))
        if call := self.read(given):
            return call
        if given.suffix.lower() in (".pt", ".pth"):
            try:
                return Call.of(torch.load(given, map_location="cpu", weights_only=True))
            except Exception as error:
                raise UsageError(f"{given} holds no plain tensors: {one_line(error)}") from None
        return self._call_of(given, input_files.read_arrays(given))

    def _call_of(self, file: Path, arrays: Mapping[str, Any]) -> Call:
        """NumPy's float64 and the like become the types that the subject's own input has."""
        own = self.call.tensors() if self.call else {}
        usual = next((p.dtype for p in self.model.parameters()), torch.float32)
        tensors = {}
        for n, (name, array) in enumerate(arrays.items()):
            tensor = torch.tensor(array)
            like = own.get(name, own.get(f"input {n}"))
            if tensor.is_floating_point():
                is_like = like is not None and like.is_floating_point()
                tensor = tensor.to(like.dtype if like is not None and is_like else usual)
            tensors[name] = tensor
        if all(map(input_files.is_unnamed, tensors)):
            return Call(tuple(tensors.values()), {})
        parameters = inspect.signature(self.model.forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if not takes_any and (unknown := [name for name in tensors if name not in parameters]):
            raise UsageError(
                f"{file} has `{unknown[0]}`, and the model takes {', '.join(parameters)}"
            )
        return Call((), tensors)


def of_object(subject: Any, name: str = "the subject") -> Subject:
    """A model, a `(model, inputs)` pair, or a function that returns one."""
    if callable(subject) and not isinstance(subject, nn.Module):
        try:
            with running.seeded():  # So that two builders which set no seed draw the same numbers.
                subject = subject()
        except (Exception, SystemExit) as error:
            raise UsageError(f"{name} failed: {one_line(error)}") from error
    if isinstance(subject, nn.Module):
        return Subject(subject, None)
    is_pair = isinstance(subject, tuple | list) and len(subject) == 2
    if not is_pair or not isinstance(subject[0], nn.Module):
        raise UsageError(
            f"{name} must give (model, inputs) with a torch.nn.Module, not {type(subject).__name__}"
        )
    return Subject(subject[0], Call.of(subject[1]))


def of_function(file: Path, function: str, modules: dict[Path, ModuleType]) -> Subject:
    path = file.resolve()
    if path not in modules:
        modules[path] = _imported(path, file)
    builder = getattr(modules[path], function, None)
    if not callable(builder):
        own = [
            name
            for name, value in vars(modules[path]).items()
            if inspect.isfunction(value) and value.__module__ == modules[path].__name__
        ]
        raise UsageError(f"{file} has no function `{function}`; it has {', '.join(own) or 'none'}")
    return of_object(builder, f"{file}:{function}")


def _imported(path: Path, shown: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_firstfault_subject_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # As for a script, and for imports that it makes later.
        sys.path.insert(0, str(path.parent))
    arguments, sys.argv = sys.argv, [str(shown)]
    try:
        with running.seeded():
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {shown} failed: {one_line(error)}") from error
    finally:
        sys.argv = arguments
    return module
