"""An ONNX model against itself optimised or in float16, or against another ONNX file."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from firstfault.compare.alignment.contenders import Contender, Judge, compare_contenders
from firstfault.compare.backends.onnx import model
from firstfault.compare.backends.onnx.model import Feeds, Model
from firstfault.compare.backends.onnx.program import OnnxProgram
from firstfault.compare.backends.onnx.quantised import QuantisedGraph
from firstfault.compare.job import Job, one_line
from firstfault.compare.outputs_only import variation_of
from firstfault.compare.quantisation.study import compare_quantised
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison

_OPTIMISED = "optimised.onnx"
_UNRELATED = 1.0  # The error of a result that has nothing to do with the right one.


def comparer(subject: Target, candidate: Target, job: Job) -> Comparer:
    assert subject.path
    reference = Model(subject.path)
    if candidate.form is Form.ONNX_RUNTIME:
        other = reference
    elif candidate.form is Form.ONNX and candidate.path:
        other = Model(candidate.path)
    elif candidate.name == "float16":
        other = _in_float16(reference, job)
    elif candidate.form is Form.INT8:
        other = _in_int8(reference, job)
    else:
        raise UsageError(
            f"an ONNX model is compared with onnxruntime, float16, int8 or another .onnx file, not "
            f"{candidate.name}; a PyTorch model goes first, with the .onnx file as its candidate"
        )

    def compare(given: Any) -> Comparison:
        job.progress("running both models")
        feeds = reference.feeds(given)
        plain = contender(reference, feeds, "reference", job)
        fused = contender(other, other.feeds(feeds), "candidate", job)
        if other is reference:
            path = job.scratch / _OPTIMISED
            fused = replace(fused, program=lambda _: OnnxProgram(other.optimised(path), feeds))
        if other.is_quantised and not reference.is_quantised:
            return compare_layers(plain, fused, (reference.path, other.path), feeds, job)
        return compare_contenders(plain, fused, job)

    return compare


def contender(subject: Model, feeds: Feeds, role: str, job: Job) -> Contender:
    """A candidate runs optimised, as in production."""
    outputs, again = subject.outputs(feeds, optimise=role == "candidate")

    def program(agrees: Judge) -> OnnxProgram:
        """The optimised graph if only that is wrong. Otherwise the file's, with its names."""
        if not agrees(outputs) and agrees(subject.outputs(feeds, optimise=False)[0]):
            return OnnxProgram(subject.optimised(job.scratch / _OPTIMISED), feeds)
        return OnnxProgram(subject.path, feeds)

    return Contender(
        outputs=outputs,
        program=program,
        floor=subject.floor,
        versions=model.VERSIONS,
        variation=variation_of(role, outputs, again, subject.floor, subject.first_random),
    )


def compare_layers(
    reference: Contender, candidate: Contender, files: tuple[Path, Path], feeds: Feeds, job: Job
) -> Comparison:
    """For a quantised candidate. If the files share no names, values can still pair the two."""

    def by_values() -> Comparison:
        return compare_contenders(reference, candidate, job)

    if reference.variation or candidate.variation:
        return by_values()
    job.progress("running each quantised layer alone")
    try:
        graph = QuantisedGraph(*files, feeds)
    except Exception:  # They share some only by chance.
        return by_values()
    if not any(layer.error < _UNRELATED for layer in graph.layers):
        return by_values()
    found = compare_quantised(graph, reference.outputs, candidate.outputs, job, by_values)
    return replace(found, versions={**reference.versions, **candidate.versions})


def _in_int8(reference: Model, job: Job) -> Model:
    """By ONNX Runtime's own dynamic quantiser, with its defaults."""
    from onnxruntime.quantization import quantize_dynamic

    job.progress("quantising to int8")
    path, level = job.scratch / "int8.onnx", logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:  # Given a path, it writes a file beside that.
        quantize_dynamic(model.load(reference.path), path, use_external_data_format=True)
    except Exception as error:
        raise UsageError(f"cannot quantise {reference.name}: {one_line(error)}") from None
    finally:
        logging.disable(level)
    return Model(path, f"{reference.name} in int8")


def _in_float16(reference: Model, job: Job) -> Model:
    """By ONNX Runtime's own converter, with its default list of operations that stay wide."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    job.progress("converting to float16")
    path = job.scratch / "float16.onnx"
    try:
        converted = convert_float_to_float16(model.load(reference.path), keep_io_types=True)
        OnnxModel(converted).topological_sort()  # The converter appends its casts at the end.
        onnx.save(converted, path, save_as_external_data=True, location="float16.data")
    except Exception as error:
        raise UsageError(f"cannot convert {reference.name} to float16: {one_line(error)}") from None
    return Model(path, f"{reference.name} in float16")
