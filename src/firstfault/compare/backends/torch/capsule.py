"""Save the blamed call. One that gives a NaN or an infinity becomes a capsule for `replay`."""

from __future__ import annotations

import io
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from firstfault.compare.backends.torch.running import as_array, mapped, tensors_in
from firstfault.compare.backends.torch.shadow import Kept
from firstfault.compare.saving import save_operation
from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.capsule import program, script
from firstfault.frameworks.torch.stored_tensors import is_storable, write_state
from firstfault.observations.divergence import Fault
from firstfault.storage import capsule_folder
from firstfault.storage.capsule_folder import Step


class _Kernels(private.TorchDispatchMode):
    """Takes down the kernels of one call, up to the first whose result is not finite."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.given: dict[str, Tensor] = {}
        self.fault: str | None = None
        self._known: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.fault or not program.is_expressible(func, args, kwargs):
            return func(*args, **kwargs)
        encoded = program.encode(args, self._operand)
        named = {key: program.encode(value, self._operand) for key, value in kwargs.items()}
        old = {kind for t in tensors_in([args, kwargs]) for kind in values.kinds_in(t)}
        result = func(*args, **kwargs)
        made = tensors_in(result)
        self.steps.append(Step(str(func), encoded, named, [self._name(t) for t in made]))
        self.fault = next((k for t in made for k in values.kinds_in(t) if k not in old), None)
        return result

    def _operand(self, tensor: Tensor) -> str:
        for n, known in reversed(list(enumerate(self._known))):
            if known is tensor:
                return f"t{n}"
        name = self._name(tensor)
        self.given[name] = tensor.detach().clone().contiguous()
        return name

    def _name(self, tensor: Tensor) -> str:
        self._known.append(tensor)
        return f"t{len(self._known) - 1}"


def with_capsule(fault: Fault, kept: Kept, autocast: torch.dtype | None, out: Path) -> Fault:
    assert fault.blamed
    given = tensors_in([kept.args, kept.kwargs])
    tensors = {f"input.{n}": tensor for n, tensor in enumerate(given)}
    results = {"reference": kept.expected, "candidate": kept.got}
    tensors |= {name: tensor for name, tensor in results.items() if tensor is not None}
    arrays = {name: as_array(tensor) for name, tensor in tensors.items()}
    fault = replace(fault, saved=save_operation(out, fault.blamed.operation, arrays))
    if kept.got is None or not values.kinds_in(kept.got) or fault.backward:
        return fault
    kernels, device = _Kernels(), kept.got.device.type
    args, kwargs = mapped([kept.args, kept.kwargs], lambda tensor: tensor.detach().clone())
    with torch.no_grad(), torch.autocast(device, autocast) if autocast else nullcontext(), kernels:
        kept.function(*args, **kwargs)
    return replace(fault, capsule=_draft(kernels, device, out))


def _draft(kernels: _Kernels, device: str, out: Path) -> str | None:
    steps, tensors, fault = kernels.steps, kernels.given, kernels.fault
    size = sum(tensor.nbytes for tensor in tensors.values())
    fits = (
        size <= capsule_folder.LARGEST_TENSOR_BYTES and len(steps) <= capsule_folder.MOST_OPERATIONS
    )
    if fault is None or not fits or not all(map(is_storable, tensors.values())):
        return None
    try:
        if fault not in program.run(steps, tensors, device):
            return None
    except (RuntimeError, TypeError, IndexError, program.Refused):
        return None
    raw = io.BytesIO()
    write_state(tensors, raw)
    return capsule_folder.write_draft(
        out,
        framework="torch",
        framework_version=str(torch.__version__),
        device=device,
        fault=fault,
        path=steps,
        smallest=steps,
        tensors=raw.getvalue(),
        script=script.of_steps(steps, tensors, fault, device),
    )
