"""The facts that a maintainer asks for first."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections.abc import Sequence
from typing import Any

from firstfault.launch import machine
from firstfault.launch.collector import Collector
from firstfault.launch.redaction import redact_command, redact_variables

_GIT_S = 10  # Against a hang, on a network's file system.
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


def git_state(command: Sequence[str]) -> dict[str, Any] | None:
    """Of the repository that holds the script, or else the working directory."""
    script = next((word for word in command if word.endswith(".py") and os.path.isfile(word)), "")
    # Without optional locks, git does not write to the index.
    words = ["--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(
            ["git", "-C", os.path.dirname(script) or ".", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    commit = re.search(rb"^# branch.oid ([0-9a-f]+)$", done.stdout, re.MULTILINE)
    is_dirty = any(line[:1] != b"#" for line in done.stdout.splitlines())
    return commit and {"commit": commit[1].decode(), "dirty": is_dirty}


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
