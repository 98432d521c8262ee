"""The facts that a maintainer asks for first."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from typing import Any

from firstfault.launch import machine
from firstfault.launch.collector import Collector
from firstfault.launch.redaction import redact_command, redact_variables

# Whole names only: a prefix such as HF_ or WANDB_ would let tokens in.
ALLOWED_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "CUBLAS_WORKSPACE_CONFIG"),
    *("NVIDIA_TF32_OVERRIDE", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ATEN_CPU_CAPABILITY"),
    *("PYTHONHASHSEED", "TOKENIZERS_PARALLELISM", "ACCELERATE_MIXED_PRECISION"),
    *("WORLD_SIZE", "RANK", "LOCAL_RANK"),
)
# These steer native libraries, and go into doctor's report.
NATIVE_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES", "KMP_DUPLICATE_LIB_OK"),
    *("MKL_ENABLE_INSTRUCTIONS", "MKL_THREADING_LAYER", "MKL_INTERFACE_LAYER", "MKL_CBWR"),
    *("ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES"),
    *("NVIDIA_VISIBLE_DEVICES", "CUDA_MODULE_LOADING"),
)


def describe(command: Sequence[str], collector: Collector) -> dict[str, Any]:
    cpu = {"type": "cpu", "name": machine.cpu_model(), "memory_bytes": machine.memory_limit()}
    runtime = dict(collector.runtime)
    return {
        "command": redact_command(command),
        "python": collector.python.get("version"),
        "executable": collector.python.get("executable"),
        "platform": platform.platform(),
        "frameworks": collector.frameworks,
        "libraries": collector.libraries,
        "devices": [{**cpu, "cores": os.cpu_count()}, *runtime.pop("devices", [])],
        "runtime": {**runtime, "nvidia_driver": machine.nvidia_driver()},
        "variables": redact_variables(ALLOWED_VARIABLES),
    }
