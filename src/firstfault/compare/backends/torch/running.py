"""Run a model so that neither it, its inputs nor the random state is any different afterwards."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from firstfault.compare import calls
from firstfault.compare.job import one_line
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError
from firstfault.frameworks.torch.base import values

HALVES = (torch.float16, torch.bfloat16)
GRADIENTS = "gradients"
VERSIONS = {"torch": str(torch.__version__)}


class Call(calls.Call):
    KIND = Tensor

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in super().tensors().items() if is_dense(tensor)}


def flattened(value: Any, name: str = "output") -> dict[str, Tensor]:
    return {path: t for path, t in calls.flattened(value, Tensor, name).items() if is_dense(t)}


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in values.tensors_in(value) if is_dense(tensor)]


def is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not is_special


def as_array(tensor: Tensor) -> Array:
    """It may share the tensor's memory."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.to(torch.complex64).numpy() if tensor.is_complex() else tensor.numpy()


def like(tensor: Tensor, array: Array) -> Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(tensor)


def stored_in(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def fresh(model: nn.Module, *, share_parameters: bool = True) -> nn.Module:
    """A copy for one run, so that caches and running statistics do not carry over to the next."""
    known: dict[int, Any] = {id(p): p for p in model.parameters()} if share_parameters else {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # PyTorch refuses to copy these.
                known[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, known)
    except Exception as error:
        raise UsageError(f"the model cannot be copied with deepcopy: {one_line(error)}") from None


def converted(model: nn.Module, call: Call, to: Any) -> tuple[nn.Module, Call]:
    """`to` is a device or a floating-point type. Unlike `Module.to`, it spares complex buffers."""
    other = fresh(model, share_parameters=False)
    if not isinstance(to, torch.dtype):
        return other.to(to), call.map(lambda tensor: tensor.to(to))
    casts = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float64: "double"}
    other = getattr(other, casts.get(to, "float"))()
    return other, call.map(lambda tensor: tensor.to(to) if tensor.is_floating_point() else tensor)


def private_inputs(call: Call, backward: bool = False) -> Call:
    return call.map(lambda t: t.detach().clone().requires_grad_(backward and t.is_floating_point()))


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(devices)):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield


def leaves_of(model: nn.Module, call: Call) -> list[Tensor]:
    return [t for t in (*model.parameters(), *call.tensors().values()) if t.requires_grad]


def gradients(outputs: Mapping[str, Tensor], leaves: list[Tensor]) -> Array:
    """All in one vector, since some are zero but for rounding. Each side gets the same signal."""
    roots = [tensor for tensor in outputs.values() if tensor.requires_grad]
    if not roots or not leaves:
        raise UsageError("--backward needs an output that depends on a parameter or a float input")
    generator = torch.Generator().manual_seed(0)
    signals = [
        (torch.randn(root.shape, generator=generator) / root.numel() ** 0.5).to(root)
        if root.numel() > 1
        else torch.ones_like(root)
        for root in roots
    ]
    found = torch.autograd.grad(roots, leaves, signals, allow_unused=True, materialize_grads=True)
    return as_array(torch.cat([g.to_dense().reshape(-1).float().cpu() for g in found]))


def arrays_of(result: Any, model: nn.Module, call: Call, backward: bool) -> dict[str, Array]:
    outputs = flattened(result)
    arrays = {name: as_array(tensor).copy() for name, tensor in outputs.items()}
    if backward:
        arrays[GRADIENTS] = gradients(outputs, leaves_of(model, call))
    return arrays
