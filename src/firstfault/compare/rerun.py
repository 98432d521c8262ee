"""Run the operation in a comparison's capsule, and hold its result against the reference's.

`firstfault replay` starts `main` in a process of its own. It prints one line of JSON.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from firstfault.compare import metrics
from firstfault.compare.input_files import array_of
from firstfault.compare.job import backend, one_line, require
from firstfault.errors import UsageError
from firstfault.storage import capsule_folder
from firstfault.storage.capsule_folder import CANDIDATE, REFERENCE, ComparedCapsule, Program
from firstfault.storage.tensor_file import Stored

# For each framework: its backend, and the packages that this needs.
_BACKENDS = {
    "torch": ("torch", ["torch"]),
    "onnxruntime": ("onnx", ["onnx", "onnxruntime"]),
    "ggml": ("ggml", []),
}
_GONE = 3  # An error that has shrunk by this factor is another error.


def answer(program: Program | None, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """`then` is the difference that was stored, and `now` the one that this machine gives."""
    expected = array_of(tensors[REFERENCE]) if {REFERENCE, CANDIDATE} <= tensors.keys() else None
    then = None if expected is None else metrics.difference(expected, array_of(tensors[CANDIDATE]))
    found: dict[str, Any] = {"then": then and asdict(then)}
    if program is None:
        return found if then else {"refused": "it holds neither an operation nor two results"}
    if program.framework not in _BACKENDS:
        return {"refused": f"it is for {program.framework}, which this firstfault cannot replay"}
    name, packages = _BACKENDS[program.framework]
    try:
        require(*packages, purpose="it")
        runner = backend(f"{name}.excerpt").Runner(program)
    except (UsageError, ValueError) as error:
        return {"refused": str(error)}
    found |= {"framework_version": runner.version, "device": runner.device}
    try:
        got = runner.run({n: t for n, t in tensors.items() if n not in (REFERENCE, CANDIDATE)})
    except UsageError as error:
        return {"refused": str(error)}
    except Exception as error:
        if then:
            return {"refused": f"its operation fails here with {one_line(error)}"}
        return found | {"raises": one_line(error), "reproduced": True}
    if expected is None or then is None:
        return found | {"reproduced": False}
    now = metrics.difference(expected, got)
    if now.problem:
        return {"refused": f"the result of its operation {now.problem}"}
    return found | {"now": asdict(now), "reproduced": now.error > min(then.error, 1) / _GONE}


def main() -> None:
    capsule = capsule_folder.read_capsule(Path(sys.argv[1]))
    assert isinstance(capsule, ComparedCapsule)
    if capsule.program is None or capsule.program.device.lower().startswith("cpu"):
        capsule_folder.limit_memory()
    print(json.dumps(answer(capsule.program, capsule.tensors)))
