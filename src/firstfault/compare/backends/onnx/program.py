"""An ONNX graph run one node at a time. A value is dropped after its last use."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from firstfault.compare.alignment.program import Enough, Node, NodeFailed, Observer, Result
from firstfault.compare.backends.onnx import model
from firstfault.compare.backends.onnx.excerpt import excerpt_of
from firstfault.compare.backends.onnx.model import PROVIDER, Feeds, is_numbers
from firstfault.compare.job import one_line
from firstfault.compare.saving import Excerpt
from firstfault.errors import UsageError
from firstfault.observations.divergence import Operation

_VIEWS = frozenset(
    [
        "Reshape",
        "Transpose",
        "Squeeze",
        "Unsqueeze",
        "Flatten",
        "Identity",
        "Slice",
        "Split",
        "Expand",
    ]
)
_MOST_CONSTANTS = 6


class OnnxProgram:
    def __init__(self, path: Path, feeds: Feeds) -> None:
        self._feeds, self._folder = feeds, path.parent
        loaded = model.load(path, weights=False)
        self._weights = {tensor.name: self._array(tensor) for tensor in loaded.graph.initializer}
        self._outputs = [output.name for output in loaded.graph.output]
        # Copies, so that the file's own bytes can go.
        self._nodes = [copied(node) for node in loaded.graph.node]
        self._functions = [copied(function) for function in loaded.functions]
        self._opsets = [copied(opset) for opset in loaded.opset_import]
        self._version = max(loaded.ir_version, 4)
        self._reads = [list(dict.fromkeys(read_by(node))) for node in self._nodes]
        self._last_use = {name: n for n, names in enumerate(self._reads) for name in names}
        self._sessions: dict[object, Any] = {}

    def excerpt(self, indices: Sequence[int]) -> Excerpt | None:
        places: dict[str, int] = {}
        self._run(lambda node, array: None, places)
        made = {name for name, index in places.items() if index in indices}
        chosen = [n for n, node in enumerate(self._nodes) if made & set(node.output)]
        chosen = [n for n in chosen if self._nodes[n].op_type != "Constant"]
        inner = {name for n in chosen for name in self._nodes[n].output}
        wanted = {
            places[name]: name for n in chosen for name in self._reads[n] if name not in inner
        }
        operands = {}

        def keep(node: Node, array: Any) -> None:
            if node.index in wanted:
                operands[wanted[node.index]] = array.copy()
            if node.index == indices[-1]:
                raise Enough

        with suppress(Enough):
            self.run(keep)
        result = next(name for name in made if places[name] == indices[-1])
        return excerpt_of(
            self._model_of([self._nodes[n] for n in chosen], operands, [result]), operands
        )

    def run(self, observer: Observer) -> Result:
        return self._run(observer, {})

    def _run(self, observer: Observer, indices: dict[str, int]) -> Result:
        values: dict[str, Any] = {}
        constants = dict(self._weights)

        def show(name: str, value: Any, node: Node) -> None:
            indices[name] = node.index
            replacement = observer(node, value if is_numbers(value) else np.zeros(0))
            values[name] = (
                value if replacement is None else np.array(replacement, value.dtype, order="C")
            )

        def fetch(name: str) -> None:
            if name not in values:
                is_input = name in self._feeds
                value = self._feeds[name] if is_input else constants[name]
                operation = _of_value("stored", value, node=name, is_stored=True)
                show(name, value, Node(len(indices), operation, is_input=is_input))

        for position, (node, reads) in enumerate(zip(self._nodes, self._reads, strict=True)):
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = self._array(node.attribute[0].t)
                continue
            for name in reads:
                fetch(name)
            parents = tuple(indices[name] for name in reads)
            scalars = [values[name] for name in reads if name in constants]
            details = {
                "node": node.name or None,
                "module": module_of(node),
                "constants": _constants(node, scalars),
            }
            for name, value in self._computed(node, {name: values[name] for name in reads}).items():
                operation = _of_value(node.op_type, value, **details)
                show(name, value, Node(len(indices), operation, parents, node.op_type in _VIEWS))
            for name in (*reads, *node.output):
                if self._last_use.get(name, -1) <= position and name not in self._outputs:
                    values.pop(name, None)
        for name in self._outputs:
            fetch(name)
        outputs = model.numbers(self._outputs, [values[name] for name in self._outputs])
        return Result(outputs, tuple(indices[name] for name in outputs))

    def _array(self, tensor: onnx.TensorProto) -> Any:
        try:
            return numpy_helper.to_array(copied(tensor), base_dir=str(self._folder))
        except Exception as error:
            raise UsageError(f"cannot read the weight `{tensor.name}`: {one_line(error)}") from None

    def _computed(self, node: onnx.NodeProto, given: dict[str, Any]) -> dict[str, Any]:
        """Weights are fed as inputs, so a session holds no tensor and like nodes can share one."""
        outputs = list(filter(None, node.output))
        has_graph = any(attribute.HasField("g") for attribute in node.attribute)
        alias = {name: name if has_graph else f"v{n}" for n, name in enumerate([*given, *outputs])}
        plain = helper.make_node(
            node.op_type,
            [alias.get(name, "") for name in node.input],
            [alias.get(name, "") for name in node.output],
            domain=node.domain,
            overload=node.overload or None,
        )
        plain.attribute.extend(node.attribute)
        try:
            fed = {alias[name]: value for name, value in given.items()}
            kinds = (declared(name, value).SerializeToString() for name, value in fed.items())
            key = (plain.SerializeToString(), *kinds)
            if key not in self._sessions:
                whole = self._model_of([plain], fed, [alias[name] for name in outputs])
                self._sessions[key] = model.session(whole.SerializeToString(), optimise=False)
            made = self._sessions[key].run(None, fed)
        except Exception as error:
            raise NodeFailed(
                f"`{node.op_type}` ({node.name}) does not run alone: {one_line(error)}"
            ) from None
        return dict(zip(outputs, made, strict=True))

    def _model_of(
        self, nodes: list[onnx.NodeProto], given: dict[str, Any], outputs: list[str]
    ) -> onnx.ModelProto:
        inputs = [declared(name, value) for name, value in given.items()]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_model(
            helper.make_graph(nodes, "nodes", inputs, results),
            opset_imports=self._opsets,
            functions=self._functions,
            ir_version=self._version,
        )


def copied(message: Any) -> Any:
    return type(message).FromString(message.SerializeToString())


def declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("float32"))
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def read_by(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what the bodies of an `If` or a `Loop` take from the outer graph."""
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        local = {value.name for value in (*graph.input, *graph.initializer)}
        local |= {name for inner in graph.node for name in inner.output}
        used = [
            *(name for inner in graph.node for name in read_by(inner)),
            *(o.name for o in graph.output),
        ]
        yield from (name for name in used if name not in local)


def _of_value(name: str, value: Any, **details: Any) -> Operation:
    dtype, shape = (value.dtype.name, value.shape) if is_numbers(value) else ("", (0,))
    return Operation(name=name, dtype=dtype, shape=shape, ran_on=PROVIDER, **details)


def module_of(node: onnx.NodeProto) -> str | None:
    """From the metadata of PyTorch's exporter, or from a name like `/stages/stages.0/conv/Conv`."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            try:
                return str(ast.literal_eval(entry.value)[-2]) or None
            except (ValueError, SyntaxError, IndexError, TypeError, KeyError):
                return None
    parts: list[str] = []
    for part in node.name.split("/")[1:-1]:
        if parts and re.fullmatch(rf"{re.escape(parts[-1])}\.\d+", part):
            parts.pop()
        parts.append(part)
    return ".".join(parts) or None


def _constants(node: onnx.NodeProto, operands: list[Any]) -> str:
    def shown(value: Any) -> str | None:
        if isinstance(value, list):
            is_short = len(value) <= _MOST_CONSTANTS and all(isinstance(v, int) for v in value)
            return str(value) if is_short else None
        if isinstance(value, bytes):
            return value.decode(errors="replace")[:40]
        return f"{value:.6g}" if isinstance(value, int | float) else None

    parts = [shown(value.item()) for value in operands if is_numbers(value) and value.size == 1]
    for attribute in node.attribute:
        text = shown(helper.get_attribute_value(attribute))
        parts.append(text and f"{attribute.name}={text}")
    return ", ".join(filter(None, parts))
