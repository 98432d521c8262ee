"""A Paddle model against another, against a PyTorch one in either role, or against an ONNX file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from firstfault.compare import calls, input_files
from firstfault.compare.alignment.contenders import Contender, compare_contenders
from firstfault.compare.backends.paddle import running
from firstfault.compare.backends.paddle.program import PaddleProgram
from firstfault.compare.backends.paddle.running import PaddleCall, Side, paddle
from firstfault.compare.building import is_paddle
from firstfault.compare.job import Job, backend, one_line, require
from firstfault.compare.metrics import Array
from firstfault.compare.outputs_only import variation_of
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison
from firstfault.watched.trees import mapped

_MODELS = (Form.OBJECT, Form.PRETRAINED)


def comparer(subject: Target, candidate: Target, job: Job) -> Comparer:
    if candidate.form not in (*_MODELS, Form.ONNX):
        raise UsageError(
            "a Paddle model is compared with another Paddle model, a PyTorch one or an .onnx "
            f"file, not {candidate.name}; give a function that returns it converted"
        )
    reference, other = _model_of(subject), _model_of(candidate)

    def compare(given: Any) -> Comparison:
        first, inputs = reference.as_reference(given, job)
        return compare_contenders(first, other.as_candidate(inputs, given is None, job), job)

    return compare


class _ArrayCall(calls.Call):
    """Inputs on their way from one framework to another."""

    KIND = np.ndarray


class _Paddle:
    def __init__(self, target: Target) -> None:
        self._model, inputs = target.value
        self._own = None if inputs is None else _tensors(inputs)

    def as_reference(self, given: Any, job: Job) -> tuple[Contender, _ArrayCall]:
        if isinstance(given, Path):
            arrays = input_files.read_arrays(given)
            is_unnamed = all(map(input_files.is_unnamed, arrays))
            given = tuple(arrays.values()) if is_unnamed else arrays
        call = self._own if given is None else self._in_own_type(_tensors(given))
        if call is None:
            raise UsageError("the model comes with no input; give one with --input")
        return self._contender(call, "reference", job), call.to(_ArrayCall, running.as_array)

    def as_candidate(self, inputs: _ArrayCall, are_own: bool, job: Job) -> Contender:
        if self._own is None or not are_own:
            call = self._in_own_type(inputs.to(PaddleCall, paddle.to_tensor))
        else:
            call = self._own.fed(inputs.tensors(), running.as_array, running.like)
        return self._contender(call, "candidate", job)

    def _in_own_type(self, call: PaddleCall) -> PaddleCall:
        usual = next((parameter.dtype for parameter in self._model.parameters()), paddle.float32)
        return call.map(lambda t: t.astype(usual) if paddle.is_floating_point(t) else t)

    def _contender(self, call: PaddleCall, role: str, job: Job) -> Contender:
        job.progress(f"running the {role}")
        side = Side(self._model, call)
        try:
            first, second = (running.arrays_of(side.run(seed=seed)) for seed in (0, 1))
        except UsageError:
            raise
        except Exception as error:
            given = (f"{running.dtype_name(t)}{list(t.shape)}" for t in call.tensors().values())
            raise UsageError(
                f"the {role} fails on its input ({', '.join(given)}): {one_line(error)}"
            ) from error
        return Contender(
            outputs=first,
            program=lambda _: PaddleProgram(side),
            floor=side.floor,
            versions=running.VERSIONS,
            variation=variation_of(role, first, second, side.floor),
            noise=lambda: side.noise(first),
            inputs={name: running.as_array(t) for name, t in call.tensors().items()},
        )


class _Torch:
    def __init__(self, target: Target) -> None:
        self._subject = backend("torch.comparing").load(target)
        self._is_pretrained = target.form is Form.PRETRAINED

    def as_reference(self, given: Any, job: Job) -> tuple[Contender, _ArrayCall]:
        call = self._subject.call_for(given)
        arrays = call.to(_ArrayCall, backend("torch.running").as_array)
        if self._is_pretrained:  # Its options, such as `use_cache`, are for Transformers alone.
            arrays = replace(arrays, kwargs=_only_arrays(arrays.kwargs))
        return self._contender(call, "reference", job), arrays

    def as_candidate(self, inputs: _ArrayCall, are_own: bool, job: Job) -> Contender:
        tensors, own = backend("torch.running"), self._subject.call
        if own is None or not are_own or self._is_pretrained:
            call = self._subject.call_for(inputs.kwargs or inputs.args)
        else:
            call = own.fed(inputs.tensors(), tensors.as_array, tensors.like)
        return self._contender(call, "candidate", job)

    def _contender(self, call: Any, role: str, job: Job) -> Contender:
        side = backend("torch.tracing").Side(self._subject.model, call)
        contender: Contender = backend("torch.ports").contender(side, role, job)
        return contender


class _Onnx:
    def __init__(self, target: Target) -> None:
        require("onnx", "onnxruntime", purpose="a comparison with ONNX Runtime")
        self._model = backend("onnx.model").Model(target.path)

    def as_candidate(self, inputs: _ArrayCall, are_own: bool, job: Job) -> Contender:
        feeds = self._model.feeds(inputs.tensors())
        contender: Contender = backend("onnx.comparing").contender(
            self._model, feeds, "candidate", job
        )
        return contender


def _model_of(target: Target) -> Any:
    kind = _Paddle if is_paddle(target) else _Onnx if target.form is Form.ONNX else _Torch
    return kind(target)


def _tensors(inputs: Any) -> PaddleCall:
    return PaddleCall.of(mapped(inputs, paddle.to_tensor, np.ndarray))


def _only_arrays(named: Mapping[str, Any]) -> dict[str, Array]:
    return {name: value for name, value in named.items() if isinstance(value, np.ndarray)}
