"""Choose how to compare a PyTorch subject with its candidate."""

from __future__ import annotations

from typing import Any

from firstfault.compare.backends.torch import compiled, ports, precision, quantised, variants
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.subjects import Subject
from firstfault.compare.job import Job, backend, require
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError


def comparer(subject: Target, candidate: Target, job: Job) -> Comparer:
    if candidate.form in (Form.GGML, Form.WHISPER_CPP):
        return backend("ggml.conversion").comparer(subject, candidate, job)  # type: ignore[no-any-return]
    if candidate.form in (Form.ONNX, Form.ONNX_RUNTIME):
        require("onnx", "onnxruntime", purpose="a comparison with ONNX Runtime")
    if job.backward and candidate.form not in (Form.PRECISION, Form.COMPILE):
        raise UsageError("--backward needs a precision, cuda or compile as the candidate")
    loaded = load(subject)
    model = loaded.model
    if candidate.form is Form.PRECISION:
        return lambda given: precision.compare(model, loaded.call_for(given), candidate.name, job)
    if candidate.form is Form.COMPILE:
        return lambda given: compiled.compare(model, loaded.call_for(given), job)
    if candidate.form is Form.VARIANT:
        return lambda given: ports.compare_sides(
            *variants.sides(model, loaded.call_for(given), candidate.name), job
        )
    if candidate.form in (Form.ONNX, Form.ONNX_RUNTIME):
        exported = backend("onnx.exported")
        return lambda given: exported.compare(model, loaded.call_for(given), candidate.path, job)
    is_int8 = candidate.form is Form.INT8
    port = Subject(quantised.in_int8(model), None) if is_int8 else load(candidate)

    def compare_port(given: Any) -> Any:
        # A Transformers model takes the reference's tokens; its own would be other ones.
        own = port.call if given is None and candidate.form is not Form.PRETRAINED else None
        sides = ports.sides(model, loaded.call_for(given), port.model, own)
        return quantised.compare(*sides, job) or ports.compare_ports(*sides, job)

    return compare_port


def load(target: Target) -> Subject:
    if target.form is Form.PRETRAINED:
        subject: Subject = backend("torch.pretrained").load(target.name.removeprefix("hf:"))
        return subject
    model, inputs = target.value
    return Subject(model, None if inputs is None else Call.of(inputs))
