"""Load a PyTorch subject, and the inputs that a user gives for it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from firstfault.compare import input_files
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.job import one_line
from firstfault.errors import UsageError
from firstfault.watched.trees import mapped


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
            return Call.of(mapped(given, torch.tensor, np.ndarray))
        if call := self.read(given):
            return call
        if given.suffix.lower() in (".pt", ".pth"):
            input_files.check_size(given)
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
