"""The settings that decide which numbers a PyTorch program computes."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import device, values
from firstfault.storage.fingerprints import Settings
from firstfault.training import describing

FLAGS = "PyTorch"
_NO_SETTINGS = ("params", "param_names")


def flags() -> Settings:
    backends: Any = torch.backends
    found = {
        "default_dtype": values.dtype_name(torch.get_default_dtype()),
        "num_threads": torch.get_num_threads(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "mkldnn.enabled": backends.mkldnn.enabled,
        "mkldnn.matmul.fp32_precision": backends.mkldnn.matmul.fp32_precision,
        "cpu_capability": backends.cpu.get_cpu_capability(),
    }
    if device.started:
        # Not `allow_tf32`: reading that raises once a program has used these newer names.
        found["matmul.fp32_precision"] = backends.cuda.matmul.fp32_precision
        found["cudnn.conv.fp32_precision"] = backends.cudnn.conv.fp32_precision
        for name in ("enabled", "benchmark", "deterministic"):
            found[f"cudnn.{name}"] = getattr(backends.cudnn, name)
    return found


def of_group(optimizer: Any, group: dict[str, Any]) -> Settings:
    given = {name: _number(value) for name, value in group.items() if name not in _NO_SETTINGS}
    found = describing.settings_in(given)
    return {"class": type(optimizer).__name__, **found}


def _number(value: Any) -> Any:
    is_number = type(value) is Tensor and value.numel() == 1 and device.is_at_hand(value)
    return value.item() if is_number else value


def of_training(optimizer: Any, schedulers: Iterable[Any]) -> dict[str, Settings]:
    """By owner."""
    groups = enumerate(optimizer.param_groups if optimizer else ())
    return {
        **{f"optimizer {number}": of_group(optimizer, group) for number, group in groups},
        **{f"scheduler {n}": describing.of_scheduler(one) for n, one in enumerate(schedulers)},
        FLAGS: flags(),
    }


def defaults_of(callee: Any) -> Settings:
    try:
        parameters = inspect.signature(callee).parameters
    except (TypeError, ValueError):
        return {}
    return describing.settings_in({n: p.default for n, p in parameters.items()}, words=True)
