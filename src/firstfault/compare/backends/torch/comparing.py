"""Choose how to compare a PyTorch subject with its candidate."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType
from typing import Any

from firstfault.compare.backends.torch import compiled, ports, precision, subjects
from firstfault.compare.backends.torch.subjects import Subject
from firstfault.compare.job import Job, backend, require
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError


def comparer(subject: Target, candidate: Target, job: Job) -> Comparer:
    if candidate.form in (Form.GGML, Form.WHISPER_CPP):
        return backend("ggml.conversion").comparer(subject, candidate, job)  # type: ignore[no-any-return]
    if candidate.form is Form.DEVICE:
        raise UsageError(f"there is no candidate `{candidate.name}` for PyTorch; {Target.HINT}")
    if candidate.form in (Form.ONNX, Form.ONNX_RUNTIME):
        require("onnx", "onnxruntime", purpose="a comparison with ONNX Runtime")
    if job.backward and candidate.form not in (Form.PRECISION, Form.COMPILE):
        raise UsageError("--backward needs a precision, cuda or compile as the candidate")
    modules: dict[Path, ModuleType] = {}
    job.progress("loading the model")
    loaded = load(subject, modules)
    model = loaded.model
    if candidate.form is Form.PRECISION:
        return lambda given: precision.compare(model, loaded.call_for(given), candidate.name, job)
    if candidate.form is Form.COMPILE:
        return lambda given: compiled.compare(model, loaded.call_for(given), job)
    if candidate.form in (Form.ONNX, Form.ONNX_RUNTIME):
        exported = backend("onnx.exported")
        return lambda given: exported.compare(model, loaded.call_for(given), candidate.path, job)
    port = load(candidate, modules)

    def compare_port(given: Any) -> Any:
        # A Transformers model takes the reference's tokens; its own would be other ones.
        own = port.call if given is None and candidate.form is not Form.PRETRAINED else None
        return ports.compare_models(model, loaded.call_for(given), port.model, own, job)

    return compare_port


def load(target: Target, modules: dict[Path, ModuleType]) -> Subject:
    if target.form is Form.PRETRAINED:
        require("transformers", purpose="a Transformers model")
        subject: Subject = backend("torch.pretrained").load(target.name.removeprefix("hf:"))
        return subject
    if target.form is Form.FUNCTION:
        assert target.path
        return subjects.of_function(target.path, target.name.rpartition(":")[2], modules)
    return subjects.of_object(target.value)
