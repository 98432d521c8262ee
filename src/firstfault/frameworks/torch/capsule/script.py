"""The smallest script that shows a capsule's fault. It needs PyTorch, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.capsule.program import operation_of
from firstfault.observations.nonfinite import Operation
from firstfault.storage.capsule_folder import RAISES, TENSORS, Step

_MOST_LITERALS = 512  # Numbers: about a screen of them.
_LOADER = f"""\
raw = (Path(__file__).parent / "{TENSORS}").read_bytes()
start = 8 + int.from_bytes(raw[:8], "little")
header = json.loads(raw[8:start])


def load(name, dtype):
    begin, end = header[name]["data_offsets"]
    data = bytearray(raw[start + begin : start + end])
    return torch.frombuffer(data, dtype=dtype).reshape(header[name]["shape"])

"""


def of_steps(steps: Sequence[Step], tensors: Mapping[str, Tensor], fault: str, device: str) -> str:
    used = {name: tensor for name, tensor in tensors.items() if name in set(_names(steps))}
    is_inline = sum(tensor.numel() for tensor in used.values()) <= _MOST_LITERALS
    moved = "" if device == "cpu" else f'.to("{device}")'
    lines = [] if is_inline else [_LOADER]
    for name, tensor in used.items():
        is_literal = is_inline or not tensor.numel()
        made = _literal(tensor) if is_literal else f'load("{name}", {tensor.dtype})'
        lines.append(f"{name} = {made}{moved}")
    for step in steps[:-1]:
        names = ", ".join(name or "_" for name in step.results)
        lines.append(f"{names} = {_call(step, device)}{moved if len(step.results) == 1 else ''}")
    lines.append(f"print({_call(steps[-1], device)})")
    return _script(lines, "raises" if fault == RAISES else f"gives {fault}", is_inline)


def of_derivative(first_op: Operation) -> str | None:
    """For a function of one operand whose gradient is bad, whatever gradient reaches it."""
    function, x = vars(torch).get(first_op.op), first_op.forward_input
    if not first_op.backward or first_op.hand_written or x is None or not callable(function):
        return None
    operand = torch.tensor([x], dtype=getattr(torch, first_op.result.dtype), device="cpu")
    try:
        with torch.enable_grad(), torch.inference_mode(False):
            leaf = operand.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(function(leaf).sum(), leaf)
    except (TypeError, RuntimeError):
        return None
    if not (kinds := values.kinds_in(gradient)):
        return None
    lines = [f"x = {_literal(operand)}.requires_grad_()", f"torch.{first_op.op}(x).backward()"]
    return _script([*lines, "print(x.grad)"], f"gives {kinds[0]}", is_inline=True)


def _script(lines: list[str], outcome: str, is_inline: bool) -> str:
    imports = [] if is_inline else ["import json", "from pathlib import Path", ""]
    title = f"# With torch {torch.__version__}, this {outcome}."
    return "\n".join([title, *imports, "import torch", "", *lines, ""])


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, Step):
        yield from _names([value.args, list(value.kwargs.values())])
    elif isinstance(value, dict) and "tensor" in value:
        yield value["tensor"]
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names(item)


def _call(step: Step, device: str) -> str:
    operation = operation_of(step)
    name = operation.overloadpacket.__name__
    arguments = [_written(value, device) for value in step.args]
    arguments += [f"{key}={_written(value, device)}" for key, value in step.kwargs.items()]
    # The public function takes the same arguments where these are tensors and numbers only.
    is_public = torch.Tag.pointwise in operation.tags or name in ("mm", "bmm", "addmm", "zeros")
    is_same = is_public and name[0] != "_" and not private.schema_of(operation).is_mutable
    callee = f"torch.{name}" if is_same and name in vars(torch) else f"torch.ops.{operation}"
    return f"{callee}({', '.join(arguments)})"


def _written(value: Any, device: str) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_written(item, device) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        value = {"float": str(value)}
    if not isinstance(value, dict):
        return repr(value)
    ((key, name),) = value.items()
    special = {"tensor": name, "float": f'float("{name}")', "device": f'torch.device("{device}")'}
    return str(special.get(key, f"torch.{name}"))


def _literal(tensor: Tensor) -> str:
    if not tensor.numel():
        return f"torch.zeros({list(tensor.shape)}, dtype={tensor.dtype})"
    return f"torch.tensor({_written(tensor.tolist(), 'cpu')}, dtype={tensor.dtype})"
