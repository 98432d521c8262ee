"""Take down the kernels that make one tensor, and run them again from a capsule."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from firstfault.compare.backends.torch.running import VERSIONS, as_array, tensors_in
from firstfault.compare.metrics import Array
from firstfault.compare.saving import Excerpt
from firstfault.errors import UsageError
from firstfault.findings.finding import optional, typed
from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.base.stored_tensors import is_storable, loaded, write_state
from firstfault.frameworks.torch.capsule import program, script
from firstfault.frameworks.torch.capsule.recording import Kernels, Listing, Node, Value, path_to
from firstfault.storage.capsule_folder import (
    LARGEST_COMPARED_BYTES,
    MOST_OPERATIONS,
    RAISES,
    Program,
    steps_of,
)
from firstfault.storage.tensor_file import Stored, read_tensors


class Recorder(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kernels = Kernels()
        self._opaque: set[Value] = set()  # Made by a kernel that no capsule can hold.
        self._unfinished: Node | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        node = self._unfinished = self._kernels.begin(func, args, kwargs)
        result = func(*args, **kwargs)
        self._unfinished = None
        if node:
            self._kernels.add(node, tensors_in(result))
        elif not func.is_view:
            self._opaque.update(map(self._kernels.value_of, tensors_in(result)))
        return result

    def take_as_given(self, tensor: Tensor) -> None:
        value = self._kernels.value_of(tensor)
        value.maker = None
        self._opaque.discard(value)

    def excerpt(self, result: Tensor | None, *, is_compiled: bool = False) -> Excerpt | None:
        """With no result, it leads to the kernel that raised."""
        value = None if result is None else self._kernels.value_of(result)
        last = value.maker if value else self._unfinished
        path = path_to(last, 2 * LARGEST_COMPARED_BYTES) if last else []
        operands = {operand for node in path for operand in node.operands}
        # A stored tensor must not stand in for the kernel that may be at fault.
        if not 0 < len(path) < MOST_OPERATIONS or operands & self._opaque:
            return None
        listing = Listing()
        steps = listing.steps(path)
        if not all(map(is_storable, listing.tensors.values())):
            return None
        on_cuda = any(t.is_cuda for t in tensors_in([result, listing.tensors]))
        device = "cuda" if on_cuda else "cpu"
        definition = {
            "steps": list(map(asdict, steps)),
            "result": value and listing.name(value),
            "compiled": is_compiled,
        }
        write_state(listing.tensors, raw := io.BytesIO())
        outcome = "another result than the reference" if value else RAISES
        return Excerpt(
            Program("torch", VERSIONS["torch"], device, definition),
            read_tensors(raw.getvalue()),
            None if is_compiled else script.of_steps(steps, listing.tensors, outcome, device),
        )


class Runner:
    version = VERSIONS["torch"]

    def __init__(self, stored: Program) -> None:
        if stored.device == "cuda" and not torch.cuda.is_available():
            raise UsageError("its operation ran on cuda, and PyTorch finds no CUDA device here")
        self.device = "cuda" if stored.device == "cuda" else "cpu"
        self._steps = steps_of(typed(stored.definition, "steps", list))
        self._result = optional(stored.definition, "result", str)
        self._is_compiled = optional(stored.definition, "compiled", bool)

    def run(self, operands: Mapping[str, Stored]) -> Array:
        def result_of(*tensors: Tensor) -> Tensor:
            given = dict(zip(operands, tensors, strict=True))
            known = program.computed(self._steps, given, self.device)
            return known[self._result] if self._result else torch.empty(0)

        tensors = [loaded(stored).to(self.device) for stored in operands.values()]
        try:
            if not self._is_compiled:
                return as_array(result_of(*tensors))
            from torch.fx.experimental.proxy_tensor import make_fx

            # The graph is traced from calls that were admitted, so no text of the capsule is in it.
            graph = make_fx(result_of)(*tensors)
            torch.compiler.reset()
            return as_array(torch.compile(graph)(*tensors))
        except program.Refused as error:
            raise UsageError(str(error)) from None
