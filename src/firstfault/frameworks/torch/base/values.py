"""Look at tensors' values without disturbing them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import private
from firstfault.observations.common import Shape
from firstfault.observations.nonfinite import BadValue
from firstfault.training import elements
from firstfault.watched import trees

NAN, INF, MINUS_INF = elements.NAN, elements.INF, elements.MINUS_INF
unravel = elements.unravel
PLAIN = (Tensor, torch.nn.Parameter)
_ONLY_TENSORS = frozenset(PLAIN)
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_READABLE_DEVICES = ("cpu", "cuda", "xpu", "mps")  # Reading a lazy device's tensor compiles it.
_TESTS = {NAN: torch.isnan, INF: torch.isposinf, MINUS_INF: torch.isneginf}
_DEEPEST = 6  # This and the next cap the time of a search that runs at every call.
_LONGEST = 4096
_FEW = 8  # A longer list that begins with a number or a text is taken to hold only such.


def dense(tensor: Tensor) -> Tensor | None:
    """An ordinary tensor with this one's own elements, if there is one."""
    if type(tensor) not in PLAIN:
        if torch.nn.parameter.is_lazy(tensor):
            return None
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            # A distributed or jagged tensor, or one with no values at all.
            local = private.own_part_of(tensor)
            return dense(local) if isinstance(local, Tensor) else None
    if not (tensor.is_cpu or tensor.device.type in _READABLE_DEVICES):
        return None
    if tensor.is_nested or tensor.layout is not torch.strided:
        return None if tensor.is_mkldnn else private.sparse_values(tensor)
    return None if private.is_functorch_tensor(tensor) else tensor


def is_dense(tensor: Tensor) -> bool:
    return dense(tensor) is tensor


def floats(tensor: Tensor) -> Tensor | None:
    """The same, for tensors that can hold a NaN."""
    values = dense(tensor)
    if values is None or values.dtype in _FLOATS:
        return values
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else None


def is_trained_leaf(tensor: Tensor) -> bool:
    """A parameter, or a tensor that serves as one. Only a view's `is_leaf` can raise."""
    if isinstance(tensor, torch.nn.Parameter):
        return True
    return tensor.requires_grad and private.base_of(tensor) is None and tensor.is_leaf


def kinds_in(tensor: Tensor) -> tuple[str, ...]:
    """Which of NaN, inf and -inf the tensor holds."""
    return inspect(tensor)[1]


def inspect(tensor: Tensor) -> tuple[float, tuple[str, ...]]:
    """The largest finite magnitude, and the non-finite kinds."""
    values = floats(tensor)
    if values is None or not values.numel():
        return 0.0, ()
    values = values.detach()
    low, high = (bound.item() for bound in torch.aminmax(values))
    if math.isfinite(low) and math.isfinite(high):
        return max(-low, high), ()
    largest = values.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
    return largest, tuple(kind for kind in _TESTS if mask_of(values, kind).any())


def mask_of(values: Tensor, kind: str) -> Tensor:
    return _TESTS[kind](values)


def first_true(mask: Tensor) -> Shape:
    return unravel(int(mask.reshape(-1).to(torch.uint8).argmax()), mask.shape)


def bad_value(tensor: Tensor, mask: Tensor | None = None) -> BadValue:
    """Describe the first element under `mask`; by default, the first that is not finite."""
    values = floats(tensor)
    assert values is not None
    mask = ~values.isfinite() if mask is None else mask
    element = first_true(mask)
    return BadValue(
        value=values[element].item(),
        dtype=dtype_name(values.dtype),
        shape=tuple(values.shape),
        element=element,
        count=int(mask.sum()),
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def start_norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Queue one norm per tensor. Nothing waits for the device until they are read."""
    values = [v for v in map(floats, tensors) if v is not None]
    return list(private.norms(values)) if values else []


def read(scalars: Sequence[Tensor], *, together: bool = False) -> list[float]:
    """Fetch single values, waiting once per device."""
    if not together and all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    numbers = [0.0] * len(scalars)
    by_device: dict[torch.device, list[int]] = {}
    for place, scalar in enumerate(scalars):
        by_device.setdefault(scalar.device, []).append(place)
    for places in by_device.values():
        fetched = torch.stack([scalars[place] for place in places]).tolist()
        for place, number in zip(places, fetched, strict=True):
            numbers[place] = number
    return numbers


def exact_norm(tensors: Iterable[Tensor]) -> float:
    def norm_over(values: Tensor, largest: float) -> float:
        return float(torch.linalg.vector_norm((values.detach() / largest).float()))

    readable = (values for values in map(floats, tensors) if values is not None)
    return elements.total_norm(readable, inspect, norm_over)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a result or a batch, in a fixed order."""
    kind = type(value)
    if kind in _ONLY_TENSORS:
        return [value]
    if kind is tuple and len(value) <= _LONGEST and _ONLY_TENSORS.issuperset(map(type, value)):
        return list(value)
    return trees.leaves(value, Tensor, _DEEPEST, _worth_searching)


def _worth_searching(value: Any) -> Any:
    held = trees.contents(value, _LONGEST)
    if not held and issubclass(type(value), torch.distributions.Distribution):
        return vars(value)
    is_data = len(held) > _FEW and type(held) is not dict and type(held[0]) in (int, float, str)
    return () if is_data else held
