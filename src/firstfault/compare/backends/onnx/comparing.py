"""An ONNX model against itself optimised or in float16, or against another ONNX file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx

from firstfault.compare import metrics
from firstfault.compare.alignment.study import compare_programs
from firstfault.compare.backends.onnx import model
from firstfault.compare.backends.onnx.model import Feeds, Model
from firstfault.compare.backends.onnx.program import NodeFailed, OnnxProgram
from firstfault.compare.job import Job, one_line
from firstfault.compare.outputs_only import by_outputs, variation_of
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison


def comparer(subject: Target, candidate: Target, job: Job) -> Comparer:
    assert subject.path
    reference = Model(subject.path)
    if candidate.form is Form.ONNX_RUNTIME:
        other = reference
    elif candidate.form is Form.ONNX and candidate.path:
        other = Model(candidate.path)
    elif candidate.name == "float16":
        other = _in_float16(reference, job)
    else:
        raise UsageError(
            f"an ONNX model is compared with onnxruntime, float16 or another .onnx file, not "
            f"{candidate.name}; a PyTorch model goes first, with the .onnx file as its candidate"
        )
    return lambda given: replace(_compare(reference, other, given, job), versions=model.VERSIONS)


def program_to_blame(
    candidate: Model,
    feeds: Feeds,
    got: metrics.Outputs,
    agrees: Callable[[metrics.Outputs], bool],
    job: Job,
) -> OnnxProgram:
    """The optimised graph if only that is wrong. Otherwise the file's, with the user's names."""
    if not agrees(got) and agrees(candidate.outputs(feeds, optimise=False)[0]):
        return OnnxProgram(candidate.optimised(job.scratch / "optimised.onnx"), feeds)
    return OnnxProgram(candidate.path, feeds)


def _compare(reference: Model, candidate: Model, given: Any, job: Job) -> Comparison:
    job.progress("running both models")
    feeds = reference.feeds(given)
    other_feeds = candidate.feeds(feeds)
    expected, again = reference.outputs(feeds, optimise=False)
    got, got_again = candidate.outputs(other_feeds, optimise=True)
    floor = max(reference.floor, candidate.floor)
    variation = variation_of("reference", expected, again, floor, reference.first_random)
    variation = variation or variation_of(
        "candidate", got, got_again, floor, candidate.first_random
    )
    is_exact = floor <= metrics.SINGLE and variation is None
    output = metrics.output_change(expected, got, exact=is_exact)
    limit = metrics.output_limit(floor) if job.tolerance is None else job.tolerance
    if variation:
        return by_outputs(output, limit, variation)

    def agrees(outputs: metrics.Outputs) -> bool:
        return metrics.output_change(expected, outputs, exact=is_exact).difference.error <= limit

    try:
        if candidate is reference:
            program = OnnxProgram(candidate.optimised(job.scratch / "optimised.onnx"), other_feeds)
        else:
            program = program_to_blame(candidate, other_feeds, got, agrees, job)
        plain = OnnxProgram(reference.path, feeds)
        return compare_programs(plain, program, job, output=output, floor=floor, limit=limit)
    except NodeFailed as error:
        return replace(by_outputs(output, limit), gaps=(str(error),))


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
