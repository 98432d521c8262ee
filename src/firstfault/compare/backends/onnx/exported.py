"""A PyTorch model against an ONNX file, or against an export that is made here."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from firstfault.compare.alignment.contenders import Contender, compare_contenders
from firstfault.compare.backends.onnx.comparing import compare_layers, contender
from firstfault.compare.backends.onnx.model import Model, load
from firstfault.compare.backends.torch import ports, running
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.tracing import Side
from firstfault.compare.job import Job, one_line, require
from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison


def compare(model: nn.Module, call: Call, path: Path | None, job: Job) -> Comparison:
    reference = ports.contender(Side(model, call), "reference", job)
    candidate = Model(path) if path else _exported(model, call, list(reference.outputs), job)
    tensors = _by_parameter(model, call) if path else _by_position(call)
    feeds = candidate.feeds({name: running.as_array(t) for name, t in tensors.items()})
    job.progress("running ONNX Runtime")
    other = contender(candidate, feeds, "candidate", job)
    if candidate.is_quantised and (plain := _exported_alike(model, call, candidate, other, job)):
        return compare_layers(reference, other, (plain, candidate.path), feeds, job)
    return compare_contenders(reference, other, job)


def _exported_alike(
    model: nn.Module, call: Call, candidate: Model, outputs: Contender, job: Job
) -> Path | None:
    """The file that was quantised, made again by the same exporter so that it has its names."""
    job.progress("exporting to ONNX")
    graph = load(candidate.path, weights=False)
    call, path = running.private_inputs(call), job.scratch / "unquantised.onnx"
    try:
        with _quiet():
            torch.onnx.export(
                running.fresh(model),
                call.args,
                path,
                kwargs=dict(call.kwargs),
                input_names=[wanted.name for wanted in candidate.inputs],
                output_names=list(outputs.outputs),
                opset_version=next(o.version for o in graph.opset_import if not o.domain),
                dynamo=not any(node.name.startswith("/") for node in graph.graph.node),
                verbose=False,
            )
    except Exception:  # Values can still pair the two.
        return None
    return path


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), running.seeded():
            warnings.simplefilter("ignore")
            yield
    finally:
        log.setLevel(level)


def _by_parameter(model: nn.Module, call: Call) -> dict[str, torch.Tensor]:
    """Exporters name and order a graph's inputs as `forward` does, and not as the caller did."""
    try:
        bound = inspect.signature(model.forward).bind(*call.args, **call.kwargs)
    except (TypeError, ValueError):
        return call.tensors()
    return running.flattened(dict(bound.arguments), "")


def _by_position(call: Call) -> dict[str, torch.Tensor]:
    return {f"input_{n}": tensor for n, tensor in enumerate(call.tensors().values())}


class _Flat(nn.Module):
    """Takes and returns plain tensors, which is all that an ONNX graph can."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.call, self.training = model, call, model.training
        self.places = {id(tensor): n for n, tensor in enumerate(call.tensors().values())}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call = self.call.map(lambda t: tensors[self.places[id(t)]] if id(t) in self.places else t)
        return tuple(running.flattened(self.model(*call.args, **call.kwargs)).values())


def _exported(model: nn.Module, call: Call, outputs: list[str], job: Job) -> Model:
    require("onnxscript", purpose="exporting to ONNX")
    job.progress("exporting to ONNX")
    call, path = running.private_inputs(call), job.scratch / "exported.onnx"
    inputs = _by_position(call)
    try:
        with _quiet():
            torch.onnx.export(
                _Flat(running.fresh(model), call),
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=outputs,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        raise UsageError(
            f"torch.onnx.export fails on this model ({one_line(error.__cause__ or error)}); "
            "export it yourself, and give the .onnx file as the candidate"
        ) from error
    return Model(path, "the exported model")
