"""An ONNX file, run whole by ONNX Runtime."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from firstfault.compare import input_files, metrics
from firstfault.compare.job import one_line
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError
from firstfault.observations.divergence import Operation

PROVIDER = "CPUExecutionProvider"
VERSIONS = {"onnxruntime": str(onnxruntime.__version__)}
_FREE_SIZE = 16
_RANDOM = ("Random", "Dropout", "Multinomial", "Bernoulli")
_FLOAT16 = onnx.TensorProto.FLOAT16
_BITS = {getattr(onnx.TensorProto, f"{u}INT{n}"): n for u in ("", "U") for n in (4, 8)}
_QUANTISED_FLOOR = 2.0**-7  # One step of 256, of a range that outliers stretch.

Feeds = Mapping[str, Array]


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # Text stands for a size that is free.

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a == b or isinstance(a, str) for a, b in sizes)


def load(path: Path, *, weights: bool = True) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=weights)
    except Exception as error:
        raise UsageError(f"{path} is not a whole ONNX model: {one_line(error)}") from None
    if not model.graph.output:
        raise UsageError(f"{path} is not an ONNX model: it has no graph")
    return model


def session(model: str | bytes, *, optimise: bool, save_as: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures come as exceptions too.
    options.enable_cpu_mem_arena = False
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if isinstance(model, bytes):  # One node: starting threads would take longer than it does.
        options.intra_op_num_threads = 1
    if save_as:
        options.optimized_model_filepath = str(save_as)
        entry = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(entry, f"{save_as.name}.data")
    return onnxruntime.InferenceSession(model, options, providers=[PROVIDER])


class Model:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path, name or str(path)
        graph = load(path, weights=False).graph
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = [self._input(value) for value in graph.input if value.name not in stored]
        self.floor = _floor(graph)
        self.is_quantised = weight_bits(graph.node, graph.initializer) is not None
        drawing = (node for node in graph.node if node.op_type.startswith(_RANDOM))
        self.first_random = next((Operation(name=n.op_type, node=n.name) for n in drawing), None)

    def outputs(self, feeds: Feeds, *, optimise: bool) -> tuple[metrics.Outputs, metrics.Outputs]:
        """Of two runs."""
        gc.collect()
        try:
            running = session(str(self.path), optimise=optimise)
        except Exception as error:
            raise UsageError(f"ONNX Runtime cannot load {self.name}: {one_line(error)}") from None
        names = [output.name for output in running.get_outputs()]
        try:
            first, second = (running.run(None, dict(feeds)) for _ in range(2))
        except Exception as error:
            raise UsageError(f"{self.name} fails on this input: {one_line(error)}") from None
        return numbers(names, first), numbers(names, second)

    def optimised(self, target: Path) -> Path:
        """The graph as production runs it. Marking outputs first would switch the fusions off."""
        session(str(self.path), optimise=True, save_as=target)
        return target

    def feeds(self, given: Any) -> Feeds:
        """By name where the names fit, and otherwise in order."""
        if given is None:
            return self._made()
        if isinstance(given, Path):
            given = input_files.read_arrays(given)
        if not isinstance(given, Mapping):
            items = given if isinstance(given, tuple | list) else [given]
            given = {f"arr_{n}": item for n, item in enumerate(items)}
        names = [wanted.name for wanted in self.inputs]
        if not set(names) <= set(given):
            if len(given) != len(names):
                raise UsageError(
                    f"{self.name} takes {', '.join(names)}, and the input has {', '.join(given)}"
                )
            others = (value for name, value in given.items() if name not in names)
            given = {name: given[name] if name in given else next(others) for name in names}
        return {w.name: self._fitted(w, np.asarray(given[w.name])) for w in self.inputs}

    def _fitted(self, wanted: Input, array: Array) -> Array:
        if not wanted.accepts(array.shape):
            shape = ", ".join(map(str, wanted.shape or ()))
            raise UsageError(
                f"{self.name} takes `{wanted.name}` in shape [{shape}], not {list(array.shape)}"
            )
        with np.errstate(all="ignore"):
            fitted = array.astype(wanted.dtype, order="C")
        if not metrics.is_float(fitted) and not np.array_equal(fitted, array):
            raise UsageError(
                f"{self.name} takes `{wanted.name}` as {wanted.dtype}, not {array.dtype}"
            )
        return fitted

    def _made(self) -> Feeds:
        """Whole numbers may be indices, so they stay at 0 and 1."""
        random, feeds = np.random.default_rng(0), {}
        for wanted in self.inputs:
            sizes = enumerate(wanted.shape or ())
            shape = [size if isinstance(size, int) else _FREE_SIZE if n else 1 for n, size in sizes]
            if wanted.dtype.kind == "f":
                values: Array = random.standard_normal(shape)
            else:
                values = np.ones(shape) if "mask" in wanted.name else random.integers(2, size=shape)
            feeds[wanted.name] = np.asarray(values, wanted.dtype)
        return feeds

    def _input(self, value: onnx.ValueInfoProto) -> Input:
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else None
        if dtype is None or dtype.kind not in "biuf":
            raise UsageError(f"{self.name} takes `{value.name}`, which is no tensor that NumPy has")
        shape = tuple(
            d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in kind.shape.dim
        )
        return Input(value.name, dtype, shape if kind.HasField("shape") else None)


def is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def numbers(names: list[str], values: list[Any]) -> metrics.Outputs:
    return {name: value for name, value in zip(names, values, strict=True) if is_numbers(value)}


def weight_bits(nodes: Iterable[onnx.NodeProto], stored: Iterable[onnx.TensorProto]) -> int | None:
    """Of the narrowest quantised weight that these nodes read."""
    nodes = list(nodes)
    if not any("uantize" in node.op_type or node.op_type == "MatMulNBits" for node in nodes):
        return None
    read = {name for node in nodes for name in node.input}
    widths = [_BITS.get(t.data_type) for t in stored if t.name in read and len(t.dims) > 1]
    widths += [a.i for node in nodes for a in node.attribute if a.name == "bits"]
    return min(filter(None, widths), default=None)


def _floor(graph: onnx.GraphProto) -> float:
    """Of the coarsest type that the graph computes in."""
    if bits := weight_bits(graph.node, graph.initializer):
        return _QUANTISED_FLOOR * 2.0 ** (8 - bits)
    types = itertools.chain(
        (tensor.data_type for tensor in graph.initializer),
        (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)),
        (a.i for n in graph.node if n.op_type == "Cast" for a in n.attribute if a.name == "to"),
    )
    return metrics.HALF if _FLOAT16 in types else metrics.SINGLE
