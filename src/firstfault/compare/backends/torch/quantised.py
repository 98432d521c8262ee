"""A PyTorch model against its quantised form."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from firstfault.compare import metrics
from firstfault.compare.backends.torch import ports, running, tracing
from firstfault.compare.backends.torch.quantised_layers import (
    Stored,
    original_of,
    quantised_in,
    twin_of,
    weight_of,
)
from firstfault.compare.backends.torch.running import as_array
from firstfault.compare.backends.torch.tracing import Function, Side, Tracer
from firstfault.compare.job import Job
from firstfault.compare.outputs_only import by_outputs
from firstfault.compare.quantisation import layers
from firstfault.compare.quantisation.layers import Channels, Layer, Trial
from firstfault.compare.quantisation.study import compare_quantised
from firstfault.errors import UsageError
from firstfault.frameworks.torch.base.values import tensors_in
from firstfault.observations.divergence import Comparison, Operation, Remedy
from firstfault.watched.trees import mapped

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_EXACT = 1e-3  # A layer that is this near its twin with the same weight rounds no activation.
_IN_FLOAT: dict[str, Function] = {
    "add": lambda a, b, *_, **__: a + b,
    "add_relu": lambda a, b, *_, **__: (a + b).relu(),
    "mul": lambda a, b, *_, **__: a * b,
    "cat": lambda tensors, dim=0, *_, **__: torch.cat(tensors, dim),
    "layer_norm": lambda x, shape, weight, bias, eps, *_, **__: F.layer_norm(
        x, shape, weight, bias, eps
    ),
}
_ao: Any = torch.ao.quantization


def in_int8(model: nn.Module) -> nn.Module:
    """PyTorch's own dynamic quantisation, with its default list of layers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        other = running.fresh(model, share_parameters=False).float()
        other = _ao.quantize_dynamic(other, dtype=torch.qint8, inplace=True)
    if not quantised_in(other, model):
        raise UsageError("`int8` quantises the Linear and recurrent layers in a model; it has none")
    return other  # type: ignore[no-any-return]


def compare(reference: Side, candidate: Side, job: Job) -> Comparison | None:
    """None unless the candidate has quantised layers, and the reference has none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each use of a quantised tensor warns that they will go.
        stored = quantised_in(candidate.model, reference.model)
        if not stored or quantised_in(reference.model, reference.model):
            return None
        return replace(_compare(reference, candidate, stored, job), versions=running.VERSIONS)


def _compare(reference: Side, candidate: Side, stored: list[Stored], job: Job) -> Comparison:
    job.progress("running both models")
    expected, variation = ports.checked_outputs(reference)
    got, own_variation = ports.checked_outputs(candidate, "candidate")
    variation = variation or own_variation
    job.progress("running each quantised layer alone")
    model = None if variation else _Model(reference, candidate, stored)
    if not (model and model.layers):
        floor = max(layers.floor_of(layer.scheme) for layer in stored)
        limit = metrics.output_limit(floor) if job.tolerance is None else job.tolerance
        return by_outputs(metrics.output_change(expected, got), limit, variation)

    def elsewhere() -> Comparison | None:
        if model.gaps or any(layer.scheme.is_static for layer in stored):
            return None
        restored = running.fresh(candidate.model)
        model.change(restored, Remedy.LEFT_OUT, range(len(model.layers)))
        return ports.compare_sides(reference, replace(candidate, model=restored), job)

    comparison = compare_quantised(model, expected, got, job, elsewhere)
    return replace(comparison, gaps=(*comparison.gaps, *model.gaps[:3]))


class _Calls(Tracer):
    """The first call of some modules, and the batch norm that reads each one's result."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names
        self.inputs: dict[str, running.Call] = {}
        self.operations: dict[str, Operation] = {}
        self.norms: dict[str, nn.Module] = {}
        self._last: tuple[str, Any] = "", None

    def begin(self, model: nn.Module, call: running.Call) -> None:
        super().begin(model, call)
        for name, module in model.named_modules():
            if name in self._names:
                module.register_forward_pre_hook(
                    lambda _, args, kwargs, name=name: self._enter(name, args, kwargs),
                    with_kwargs=True,
                )
                module.register_forward_hook(lambda _, __, y, name=name: self._made(name, y))
            elif isinstance(module, _NORMS):
                module.register_forward_pre_hook(self._normalise)

    def _enter(self, name: str, args: Any, kwargs: Any) -> None:
        if name not in self.inputs:
            self.inputs[name] = running.private_inputs(running.Call(args, kwargs))
            self.operations[name] = self.describe(nn.Module.forward, torch.empty(0))

    def _made(self, name: str, result: Any) -> None:
        self._last = name, result

    def _normalise(self, norm: nn.Module, args: Any) -> None:
        if args and args[0] is self._last[1]:
            self.norms[self._last[0]] = norm


@dataclass(frozen=True)
class _Pair:
    stored: Stored
    twin: nn.Module
    span: tuple[float, float]  # Of the twin's result.


class _Model:
    def __init__(self, reference: Side, candidate: Side, stored: list[Stored]) -> None:
        self._candidate = candidate
        names = {layer.name: original_of(layer, reference.model) for layer in stored}
        self.gaps = [f"the reference has no layer like `{n}`" for n in names if names[n] is None]
        reference.run(theirs := _Calls({name for name in names.values() if name is not None}))
        candidate.run(ours := _Calls(set(names)))
        by_name = {layer.name: layer for layer in stored}
        self.layers: list[Layer] = []
        self._pairs: list[_Pair] = []
        for name, own in ours.inputs.items():
            if (other := names[name]) is None or other not in theirs.inputs:
                continue
            layer, original = by_name[name], reference.model.get_submodule(other)
            twin = twin_of(layer, original, theirs.norms.get(other))
            operation = replace(
                theirs.operations[other], name=type(original).__name__.lower(), module=name or None
            )
            try:
                with torch.no_grad():
                    trial = _trial(layer, twin, theirs.inputs[other], own, operation)
            except Exception:
                self.gaps.append(f"`{name}` does not run alone on the reference's input")
                continue
            result = trial.expected.values
            self.layers.append(layers.layer_of(trial))
            self._pairs.append(_Pair(layer, twin, (float(result.min()), float(result.max()))))

    def outputs(self, remedy: Remedy, chosen: Sequence[int]) -> metrics.Outputs:
        is_static = any(pair.stored.scheme.is_static for pair in self._pairs)
        kind = _Calibrating if remedy is Remedy.CALIBRATED else _Mixing
        tracer = kind() if is_static else None
        return self._candidate.run(tracer, prepare=lambda m: self.change(m, remedy, chosen))

    def change(self, model: nn.Module, remedy: Remedy, chosen: Sequence[int]) -> None:
        is_whole = remedy is Remedy.CALIBRATED  # Nobody calibrates one layer.
        for n in range(len(self._pairs)) if is_whole else chosen:
            pair, scheme = self._pairs[n], self.layers[n].loss.scheme
            module: Any = model.get_submodule(pair.stored.name)
            twin: Any = pair.twin
            if remedy is Remedy.CALIBRATED:
                module.scale, module.zero_point = _parameters(*pair.span)
            elif remedy is Remedy.LEFT_OUT:
                module.forward = _InFloat(twin, _has_relu(module))
            elif pair.stored.is_eager:
                scales = layers.per_channel(_weight(twin), 8)[1]
                zeros = torch.zeros(len(scales), dtype=torch.long)
                weight = torch.quantize_per_channel(
                    twin.weight.detach(), torch.from_numpy(scales).double(), zeros, 0, torch.qint8
                )
                module.set_weight_bias(weight, module.bias())
            elif scheme.activation_bits or not scheme.weight_bits:
                raise NotImplementedError("we do not know how this layer stores its scales")
            else:
                whole, scales = layers.per_channel(_weight(twin), scheme.weight_bits)
                rounded = running.like(twin.weight, whole * layers.along(scales, _weight(twin)))
                module.forward = _with_weight(twin, rounded).forward

    def code(self, remedy: Remedy, chosen: Sequence[int]) -> tuple[str, ...]:
        stored = [self._pairs[n].stored for n in chosen]
        if remedy is Remedy.CALIBRATED or not all(s.is_eager for s in stored):
            return ()
        if any(layer.scheme.is_static for layer in stored):
            line = "model.qconfig = torch.ao.quantization.default_per_channel_qconfig"
            more = "# With it, the sums and norms that its result reaches before the next layer."
            return (line if remedy is Remedy.PER_CHANNEL else more,)
        config = "None" if remedy is Remedy.LEFT_OUT else "per_channel_dynamic_qconfig"
        kinds = sorted({f"nn.{type(pair.twin).__name__}" for pair in self._pairs})
        entries = [
            *(f"{kind}: default_dynamic_qconfig" for kind in kinds),
            *(f"{layer.name!r}: {config}" for layer in stored),
        ]
        return (f"quantize_dynamic(model, {{{', '.join(entries)}}})",)


def _trial(
    layer: Stored, twin: nn.Module, call: running.Call, own: running.Call, operation: Operation
) -> Trial:
    def result_of(module: Any, call: running.Call, relu: bool = False) -> Tensor:
        call = running.private_inputs(call)
        result = next(iter(running.flattened(_floats(module(*call.args, **call.kwargs))).values()))
        return result.relu() if relu else result

    given, relu = next(iter(call.tensors().values())), _has_relu(layer.module)
    like = own.args[0] if own.args and isinstance(own.args[0], Tensor) else given
    ranges: tuple[tuple[float, float] | None, ...] = None, None
    if like.is_quantized:
        module: Any = layer.module
        scale, zero = like.q_scale(), like.q_zero_point()
        fed = call.map(lambda t: torch.quantize_per_tensor(t, scale, zero, like.dtype))
        ranges = _range(scale, zero), _range(float(module.scale), int(module.zero_point))
    else:
        fed = call.map(lambda t: t.to(like.dtype) if t.is_floating_point() else t)
    expected, got = result_of(twin, call, relu), result_of(copy.deepcopy(layer.module), fed)
    by_weight, scheme = None, layer.scheme
    if layer.weight is not None:
        by_weight = as_array(result_of(_with_weight(twin, layer.weight), call, relu))
        noise = max(_EXACT, 2 * metrics.roundoff(tracing.of_tensor("", got).dtype))
        if not layer.is_eager and metrics.difference(by_weight, as_array(got)).error > noise:
            scheme = replace(
                scheme, activation_bits=scheme.weight_bits if scheme.weight_type else 8
            )
    axis = -len(twin.kernel_size) - 1 if hasattr(twin, "kernel_size") else -1  # type: ignore[arg-type]
    described = tracing.of_tensor(operation.name, got)
    return Trial(
        operation=replace(operation, dtype=described.dtype, shape=described.shape),
        scheme=scheme,
        given=Channels(as_array(given), axis) if given.is_floating_point() else None,
        expected=Channels(as_array(expected), axis),
        got=as_array(got),
        weight=None if weight_of(twin) is None else _weight(twin),
        rounded=None if layer.weight is None else as_array(layer.weight),
        by_weight=by_weight,
        ranges=ranges,
    )


@dataclass(frozen=True)
class _InFloat:
    """A layer that was left out."""

    twin: nn.Module
    relu: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first, dtype = args[0] if args else None, next(self.twin.parameters()).dtype
        if not isinstance(first, Tensor) or not (first.is_quantized or first.is_floating_point()):
            return self.twin(*args, **kwargs)
        result = self.twin(
            getattr(first, "unrounded", _floats(first)).to(dtype), *args[1:], **kwargs
        )
        result = result.relu() if self.relu else result
        return result.to(_floats(first).dtype) if isinstance(result, Tensor) else result


class _Mixing(Tracer):
    """Among static layers, a float result stays so through sums and norms, up to the next layer."""

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.quantize_per_tensor:
            result = function(*args, **kwargs)
            result.unrounded = args[0]  # The stub before a layer that is left out goes with it.
            return result
        name, home = tracing.name_of(function), str(function)
        is_static = (
            home.startswith("quantized.") and "dynamic" not in name and "embedding" not in name
        )
        operands = tensors_in(args[: 2 if name in _IN_FLOAT and name != "layer_norm" else 1])
        if not is_static or not any(tensor.is_floating_point() for tensor in operands):
            return function(*args, **kwargs)
        if name in _IN_FLOAT:
            return _IN_FLOAT[name](*mapped(list(args), _floats, Tensor), **kwargs)
        rounded = torch.quantize_per_tensor(args[0], *_fitting(args[0]), torch.quint8)
        return function(rounded, *args[1:], **kwargs)


class _Calibrating(Tracer):
    """Gives the scales outside the layers, at the input and at sums, the range that they meet."""

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        name = tracing.name_of(function)
        if function is torch.quantize_per_tensor:
            return function(args[0], *_fitting(args[0]), args[3])
        if (
            name in ("add", "add_relu")
            and len(args) > 1
            and getattr(args[1], "is_quantized", False)
        ):
            total = _floats(args[0]) + _floats(args[1])
            return function(*args[:2], *_fitting(total.relu() if "relu" in name else total))
        return function(*args, **kwargs)


def _floats(value: Any) -> Any:
    return value.dequantize() if isinstance(value, Tensor) and value.is_quantized else value


def _has_relu(module: nn.Module) -> bool:
    return (
        type(module).__module__.startswith("torch.ao.nn.intrinsic")
        and "ReLU" in type(module).__name__
    )


def _weight(twin: Any) -> Channels:
    is_by_column = type(twin).__name__ == "Conv1D" or getattr(twin, "transposed", False)
    return Channels(as_array(twin.weight), int(is_by_column))


def _with_weight(twin: Any, weight: Tensor) -> nn.Module:
    other: nn.Module = copy.deepcopy(twin, {id(twin.weight): nn.Parameter(weight.to(twin.weight))})
    return other


def _range(scale: float, zero: int) -> tuple[float, float]:
    return -zero * scale, (255 - zero) * scale


def _fitting(tensor: Tensor) -> tuple[float, int]:
    return _parameters(float(tensor.min()), float(tensor.max()))


def _parameters(lowest: float, highest: float) -> tuple[float, int]:
    lowest, highest = min(lowest, 0.0), max(highest, 0.0)
    scale = max(highest - lowest, 1e-12) / 127
    return scale, round(-lowest / scale)
