"""A PyTorch model against an ONNX file, or against an export that is made here."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import warnings
from pathlib import Path

import torch
from torch import nn

from firstfault.compare.alignment.contenders import compare_contenders
from firstfault.compare.backends.onnx.comparing import contender
from firstfault.compare.backends.onnx.model import Model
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
    return compare_contenders(reference, contender(candidate, feeds, "candidate", job), job)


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
    inputs, log = _by_position(call), logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), running.seeded():
            warnings.simplefilter("ignore")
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
    finally:
        log.setLevel(level)
    return Model(path, "the exported model")
