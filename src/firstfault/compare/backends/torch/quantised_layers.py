"""Recognise the quantised layers of a model, whichever library made them, and their float twins."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fusion

from firstfault.compare.backends.torch.running import as_array
from firstfault.compare.quantisation import grids
from firstfault.frameworks.torch.base.values import dtype_name
from firstfault.observations.quantisation import Scheme

_EAGER = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
_EAGER_BITS = 7  # By default it leaves one bit of the activations unused, so that sums fit.
_LIKE_BITS = {"float8_e4m3fn": 6, "float8_e4m3fnuz": 6, "float8_e5m2": 5, "float16": 11}
_RELATED = 0.5  # The cosine between a weight's rows and their roundings.


@dataclass(frozen=True)
class Stored:
    """A quantised layer of the candidate."""

    name: str
    module: nn.Module
    scheme: Scheme
    weight: Tensor | None  # As floats, if it can be read.

    @property
    def is_eager(self) -> bool:
        """Whether `torch.ao.quantization` made it."""
        return type(self.module).__module__.startswith(_EAGER)


def quantised_in(candidate: nn.Module, reference: nn.Module) -> list[Stored]:
    found: list[Stored] = []
    originals = dict(reference.named_modules())
    for name, module in candidate.named_modules():
        is_inside = found and name.startswith(f"{found[-1].name}." * bool(found[-1].name))
        original = originals.get(name)
        if not is_inside and (layer := _eager(name, module) or _other(name, module, original)):
            found.append(layer)
    return found


def _eager(name: str, module: Any) -> Stored | None:
    home = type(module).__module__
    is_recurrent = home.endswith(".rnn")
    if not home.startswith(_EAGER) or not (
        is_recurrent or callable(getattr(module, "weight", None))
    ):
        return None
    weight = None if is_recurrent else module.weight()
    if weight is not None and not weight.is_quantized:
        return Stored(name, module, _of_floats("float16"), weight)
    scheme = Scheme(
        weight_bits=4 if weight is not None and weight.dtype is torch.quint4x2 else 8,
        activation_bits=None if "embedding" in home else _EAGER_BITS,
        is_static=".dynamic" not in home and "embedding" not in home,
    )
    return Stored(name, module, scheme, None if weight is None else weight.dequantize())


def _other(name: str, module: nn.Module, original: nn.Module | None) -> Stored | None:
    """Integers in place of the original's weight, or floats that were moved onto a grid."""
    wanted, weight = weight_of(original), getattr(module, "weight", None)
    if wanted is None:
        return None
    for held in _held(module):
        kind = dtype_name(held.dtype)
        if kind.startswith("float8") and held.numel() == wanted.numel():
            return Stored(name, module, _of_floats(kind), _read(module, original))
        if held.is_floating_point() or held.dtype is torch.bool:
            continue
        packed = 8 * held.element_size() * held.numel() / wanted.numel()
        if held.numel() == wanted.numel() or packed in (2, 3, 4, 8):
            is_packed = held.numel() < wanted.numel()
            bits = packed if is_packed else grids.bits_of_integers(*map(int, held.aminmax()))
            return Stored(name, module, Scheme(weight_bits=bits), _read(module, original))
    is_like = isinstance(weight, Tensor) and weight.shape == wanted.shape and _is_plain(weight)
    if weight is not None and is_like and not torch.equal(weight.to(wanted), wanted):
        on_grid = grids.bits_of_floats(as_array(wanted), as_array(weight))
        return Stored(name, module, Scheme(weight_bits=on_grid), weight) if on_grid else None
    return None


def _of_floats(kind: str) -> Scheme:
    return Scheme(weight_bits=_LIKE_BITS.get(kind, 5), weight_type=kind)


def _is_plain(tensor: Tensor) -> bool:
    return not hasattr(tensor, "__tensor_flatten__") and tensor.is_floating_point()


def _held(module: nn.Module) -> Iterator[Tensor]:
    """Its own tensors, and those inside a tensor subclass such as torchao's."""
    attributes = (value for value in vars(module).values() if isinstance(value, Tensor))
    pending: list[Any] = [*module.parameters(False), *module.buffers(False), *attributes]
    for tensor in pending:
        if hasattr(tensor, "__tensor_flatten__"):
            pending += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif tensor is not None and tensor.ndim > 1 and not tensor.is_quantized:
            yield tensor


def _read(module: nn.Module, original: nn.Module | None) -> Tensor | None:
    """However it is packed, a linear layer gives its weight when it is given the identity."""
    if not isinstance(original, nn.Linear):
        return None
    probe = F.pad(torch.eye(original.in_features), (0, 0, 0, 1)).to(original.weight)
    try:
        with torch.no_grad():
            columns = copy.deepcopy(module)(probe)
    except Exception:
        return None
    return torch.as_tensor(columns[:-1] - columns[-1]).T


def weight_of(module: nn.Module | None) -> Tensor | None:
    weight = getattr(module, "weight", None)
    return weight if isinstance(weight, Tensor) and weight.ndim > 1 and _is_plain(weight) else None


def original_of(layer: Stored, reference: nn.Module) -> str | None:
    """By name, unless a wrapper or a stub has shifted the names: then by the weight's values."""
    modules = dict(reference.named_modules())
    if layer.weight is None:
        names = (name for name in modules if f".{layer.name}".endswith(f".{name}"))
        return max(names, key=len, default=None)
    rounded = layer.weight

    def likeness(name: str) -> float:
        weight = weight_of(modules.get(name))
        if weight is None or weight.shape != rounded.shape:
            return -1.0
        cosines = F.cosine_similarity(weight.flatten(1), rounded.flatten(1).to(weight)).abs()
        return float(cosines.detach()[rounded.flatten(1).any(1)].mean().nan_to_num())

    if likeness(layer.name) > _RELATED:
        return layer.name
    best = max(modules, key=likeness)
    is_related = likeness(best) > max(_RELATED, 2 * likeness(layer.name))
    return best if is_related else layer.name if likeness(layer.name) >= 0 else None


def twin_of(layer: Stored, original: nn.Module, norm: nn.Module | None) -> nn.Module:
    """With the batch norm that follows folded in, if the candidate has it so."""
    if norm is None or layer.weight is None or norm.training or original.training:
        return original
    fold: Any = (
        fusion.fuse_linear_bn_eval if isinstance(original, nn.Linear) else fusion.fuse_conv_bn_eval
    )
    twins: list[Any] = [original, fold(original, norm)]
    gaps = [float((twin.weight.detach() - layer.weight).norm()) for twin in twins]
    return twins[gaps.index(min(gaps))]  # type: ignore[no-any-return]
