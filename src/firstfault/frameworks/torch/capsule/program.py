"""Run a capsule's operations. The capsule may come from anyone, so each is checked first."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.stored_tensors import is_storable
from firstfault.storage.capsule_folder import RAISES, Step

_NAME = re.compile(r"aten\.(\w+)\.(\w+)", re.ASCII)
_PLAIN_TYPE = re.compile(
    r"(Optional\[|List\[)*(Tensor|number|int|SymInt|float|bool|complex|Device|Generator)\]*"
)
_CHOICES = ("approximate", "rounding_mode", "reduce", "mode", "UPLO", "driver", "side")
# These have plain arguments, but reach past their operands or trust indices that nobody checked.
_REFUSED = re.compile(
    r"resize|^set_|strided|reshape_alias|unsafe_(?!view|split)|sparse|nested|_pin|record_stream"
    r"|assert|mkldnn_reorder|_cufft|_make_|_test|_from_|quantized|_local_scalar|_chunk_cat"
)
_NAMED_KINDS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_DEEPEST = 3  # Of lists: the arguments, a list among them, and one to spare.


class Refused(Exception):
    """Not an operation that only computes on tensors, or not an argument for one."""


@functools.cache
def is_admitted(operation: Any) -> bool:
    schema = private.schema_of(operation)
    return (
        operation.namespace == "aten"
        and private.has_kernel(operation)
        and not _REFUSED.search(operation.overloadpacket.__name__)
        and all(_PLAIN_TYPE.fullmatch(str(a.type)) or a.name in _CHOICES for a in schema.arguments)
        and bool(schema.returns)
        and all("Tensor" in str(result.type) for result in schema.returns)
    )


def is_expressible(operation: Any, args: Any, kwargs: Any) -> bool:
    try:
        encode([*args, *kwargs.values()], lambda tensor: "")
    except Refused:
        return False
    return is_admitted(operation) and all(map(is_storable, values.tensors_in([*args, kwargs])))


def encode(value: Any, name_of: Callable[[Any], str]) -> Any:
    """`name_of` names a tensor, or what stands for one."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [encode(item, name_of) for item in value]
    if isinstance(value, torch.device):
        return {"device": value.type}
    for key, kind in _NAMED_KINDS.items():
        if isinstance(value, kind):
            return {key: str(value).removeprefix("torch.")}
    if isinstance(value, Tensor) or isinstance(getattr(value, "tensor", None), Tensor):
        return {"tensor": name_of(value)}
    raise Refused


def operation_of(step: Step) -> Any:
    name = _NAME.fullmatch(step.op)
    packet = getattr(torch.ops.aten, name[1], None) if name else None
    overloads = packet.overloads() if isinstance(packet, private.OperatorPacket) else ()
    if name is None or name[2] not in overloads:
        raise Refused(f"`{step.op}` is no operation of this PyTorch")
    if not is_admitted(operation := getattr(packet, name[2])):
        raise Refused(f"`{step.op}` does more than compute on tensors")
    return torch.ops.aten.reshape.default if operation in _RESHAPES else operation


def run(steps: Sequence[Step], tensors: Mapping[str, Tensor], device: str) -> tuple[str, ...]:
    """What the last step gives: the kinds of its non-finite values, or that it raises."""
    operation = operation_of(steps[-1])
    args, kwargs = _arguments(steps[-1], computed(steps[:-1], tensors, device), device)
    try:
        results = _call(operation, args, kwargs, device)
    except (IndexError, RuntimeError) as error:
        if isinstance(error, IndexError) or _runs_with_zeros(operation, args, kwargs, device):
            return (RAISES,)
        raise
    return tuple({kind: None for result in results for kind in values.kinds_in(result)})


def computed(
    steps: Sequence[Step], tensors: Mapping[str, Tensor], device: str
) -> dict[str, Tensor]:
    """The given tensors, and each step's results."""
    operations, known = [operation_of(step) for step in steps], dict(tensors)
    for step, operation in zip(steps, operations, strict=True):
        results = _call(operation, *_arguments(step, known, device), device)
        known.update((name, t) for name, t in zip(step.results, results, strict=False) if name)
    return known


def _arguments(step: Step, known: Mapping[str, Tensor], device: str) -> tuple[Any, Any]:
    kwargs = {key: _decode(value, known, device) for key, value in step.kwargs.items()}
    return _decode(step.args, known, device), kwargs


def _call(operation: Any, args: Any, kwargs: Any, device: str) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(device, enabled=False):
        return values.tensors_in(operation(*args, **kwargs))


def _runs_with_zeros(operation: Any, args: Any, kwargs: Any, device: str) -> bool:
    """Then it was an index that made it raise; the kernels' messages vary too much to tell."""
    for tensor in values.tensors_in([args, kwargs]):
        if not tensor.is_floating_point():
            tensor.zero_()
    try:
        _call(operation, args, kwargs, device)
    except (IndexError, RuntimeError):
        return False
    return True


def _decode(value: Any, known: Mapping[str, Tensor], device: str, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < _DEEPEST:
        return [_decode(item, known, device, depth + 1) for item in value]
    if not isinstance(value, list | dict):
        return value
    key, name = next(iter(value.items()), (None, None)) if isinstance(value, dict) else (None, None)
    if isinstance(name, str):
        if key == "tensor" and name in known:
            return known[name].to(device, copy=True)  # The operation may write to it.
        if key == "float" and name in (values.NAN, values.INF, values.MINUS_INF):
            return float(name)
        if key == "device":
            return torch.device(device)
        if key in _NAMED_KINDS and isinstance(found := vars(torch).get(name), _NAMED_KINDS[key]):
            return found
    raise Refused(f"{str(value)[:60]} is no tensor of this capsule, number or type")
