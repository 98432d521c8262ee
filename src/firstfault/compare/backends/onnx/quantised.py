"""An ONNX model against what ONNX Runtime's quantiser made of it.

The quantiser keeps the names of float tensors. A layer is what lies between names that both have.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from firstfault.compare import metrics
from firstfault.compare.backends.onnx import model, program
from firstfault.compare.backends.onnx.model import Feeds
from firstfault.compare.metrics import Array
from firstfault.compare.quantisation import layers
from firstfault.compare.quantisation.layers import Channels, Layer, Trial
from firstfault.observations.divergence import Operation, Remedy
from firstfault.observations.quantisation import Scheme

_WEIGHTED = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "LSTM")
_ROUNDING = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeLSTM")
_QUANTISED = (*_ROUNDING, "DequantizeLinear", "MatMulNBits", "MatMulInteger", "ConvInteger")
_FOLDED = ("Relu", "Clip")  # The quantiser drops them, and leaves their work to the rounding.
_BIASES = {"QGemm": 6, "QLinearConv": 8}  # The place among the inputs.

Nodes = Sequence[onnx.NodeProto]


class _Graph:
    def __init__(self, path: Path, original: Nodes = ()) -> None:
        self.proto = model.load(path)
        self.weights = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        self.nodes = list(self._with_floats(self.proto.graph.node, original))
        self.makers = {name: n for n, node in enumerate(self.nodes) for name in node.output}
        self.fed = {value.name for value in self.proto.graph.input} - self.weights.keys()
        for node in self.nodes:
            if not self.fed.isdisjoint(program.read_by(node)):
                self.fed.update(node.output)

    def _with_floats(self, nodes: Nodes, original: Nodes) -> Iterator[onnx.NodeProto]:
        """Where integers pass from layer to layer, they go through the float tensor once more."""
        made = {name for node in nodes for name in node.output}
        kept = {node.name for node in nodes}
        after = {
            n.input[0]: n.output[0] for n in original if n.op_type in _FOLDED and n.name not in kept
        }
        for node in nodes:
            yield node
            name = node.output[0].removesuffix("_quantized")
            scales = [f"{name}_scale", f"{name}_zero_point"]
            if (
                name not in made
                and self.weights.keys() >= set(scales)
                and node.op_type not in _ROUNDING
            ):
                whole, node.output[0] = node.output[0], f"{name} as integers"
                name = name if after.get(name) in made else after.get(name, name)
                yield helper.make_node("DequantizeLinear", [node.output[0], *scales], [name])
                yield helper.make_node("QuantizeLinear", [name, *scales], [whole])

    def region(self, end: str, starts: Collection[str]) -> list[onnx.NodeProto]:
        found, pending = set(), [end]
        for name in pending:
            if (n := self.makers.get(name)) is not None and n not in found:
                found.add(n)
                pending += [read for read in program.read_by(self.nodes[n]) if read not in starts]
        return [self.nodes[n] for n in sorted(found)]

    def run(
        self,
        nodes: Nodes,
        given: Feeds,
        names: Sequence[str],
        weights: Mapping[str, onnx.TensorProto] | None = None,
    ) -> dict[str, Any]:
        known, read = {**self.weights, **(weights or {})}, _reads(nodes)
        given = {name: value for name, value in given.items() if name in read}
        graph = helper.make_graph(
            nodes,
            "part",
            [program.declared(name, value) for name, value in given.items()],
            [onnx.ValueInfoProto(name=name) for name in names],
            [known[name] for name in read if name in known],
        )
        whole = helper.make_model(
            graph,
            opset_imports=self.proto.opset_import,
            functions=self.proto.functions,
            ir_version=max(self.proto.ir_version, 4),
        )
        made = model.session(whole.SerializeToString(), optimise=False).run(None, given)
        return dict(zip(names, made, strict=True))

    def array(self, name: str) -> Array:
        return numpy_helper.to_array(self.weights[name])


@dataclass(frozen=True)
class _Part:
    end: str
    main: onnx.NodeProto  # The reference's node with the weight, or else its last.
    theirs: Nodes
    ours: Nodes
    rounded: str  # The candidate's name for the result, once that is rounded.


class QuantisedGraph:
    def __init__(self, reference: Path, candidate: Path, feeds: Feeds) -> None:
        theirs = _Graph(reference)
        ours = _Graph(candidate, theirs.nodes)
        self._theirs, self._ours, self._feeds = theirs, ours, feeds
        shared = theirs.fed & ours.fed
        self._quantisers = {n.input[0]: n for n in ours.nodes if n.op_type == "QuantizeLinear"}
        self._restored = {
            n.input[0]: n.output[0] for n in ours.nodes if n.op_type == "DequantizeLinear"
        }
        ends = [name for node in theirs.nodes for name in node.output if name in shared]
        self._parts = [part for end in ends if (part := self._part(end, shared))]
        wanted = {
            name
            for part in self._parts
            for name in (part.end, *_reads(part.theirs), *_reads(part.ours))
        }
        names = sorted(wanted & shared - feeds.keys())
        self._values = {**feeds, **(theirs.run(theirs.nodes, feeds, names) if names else {})}
        self._parts = [part for part in self._parts if metrics.is_float(self._values[part.end])]
        self.layers: list[Layer] = [layers.layer_of(self._trial(part)) for part in self._parts]

    def _part(self, end: str, shared: Collection[str]) -> _Part | None:
        quantiser = self._quantisers.get(end)
        rounded = self._restored.get(quantiser.output[0], end) if quantiser else end
        ours = self._ours.region(rounded, {*shared} - {end})
        theirs = self._theirs.region(end, shared)
        weighted = [node for node in theirs if node.op_type in _WEIGHTED and self._weight(node)]
        if len(weighted) > 1:
            raise NotImplementedError("two layers have no name between them")
        if not any(node.op_type in _QUANTISED for node in ours):
            return None
        return _Part(end, (weighted or theirs)[-1], theirs, ours, rounded)

    def _weight(self, node: onnx.NodeProto) -> str | None:
        weights = self._theirs.weights
        return next((n for n in node.input if n in weights and len(weights[n].dims) > 1), None)

    def _channels(self, part: _Part) -> Channels | None:
        if part.main.op_type not in _WEIGHTED or (name := self._weight(part.main)) is None:
            return None
        is_transposed = any(a.name == "transB" and a.i for a in part.main.attribute)
        by_row = is_transposed or part.main.op_type in ("Conv", "Gather")
        return Channels(self._theirs.array(name), 0 if by_row else 1)

    def _stored(self, part: _Part) -> tuple[str, Array, bool] | None:
        """The stem of the weight's names, its values as floats, and whether it is transposed."""
        weight, ours = self._channels(part), self._ours
        read = (n for n in _reads(part.ours) if n in ours.weights and len(ours.weights[n].dims) > 1)
        name = next(read, "").removesuffix("_quantized")
        names = [f"{name}_{suffix}" for suffix in ("quantized", "scale", "zero_point")]
        if weight is None or not ours.weights.keys() >= set(names):
            return None
        whole, scale, zero = (ours.array(n).astype(np.float32) for n in names)
        # The quantiser turns a `Gemm` into a `MatMul`, and transposes the weight for that.
        is_turned = weight.axis == 0 and any("MatMul" in node.op_type for node in part.ours)
        whole = whole.T if is_turned else whole
        if whole.shape != weight.values.shape or scale.size not in (1, whole.shape[weight.axis]):
            return None
        return name, (whole - layers.along(zero, weight)) * layers.along(scale, weight), is_turned

    def _trial(self, part: _Part) -> Trial:
        values, main = self._values, part.main
        given = {name: value for name, value in values.items() if name != part.end}
        got = self._ours.run(part.ours, given, [part.rounded])[part.rounded]
        source = next((n for n in _reads(part.theirs) if n in given), "")
        weight, stored, by_weight = self._channels(part), self._stored(part), None
        if stored and (name := self._weight(main)):
            other = {name: numpy_helper.from_array(stored[1], name)}
            by_weight = self._theirs.run(part.theirs, given, [part.end], other)[part.end]
        kinds, axis = {node.op_type for node in part.ours}, 1 if "Conv" in main.op_type else -1
        scheme = Scheme(
            weight_bits=model.weight_bits(part.ours, self._ours.weights.values()),
            activation_bits=None if kinds.isdisjoint(_ROUNDING) else 8,
            is_static="QuantizeLinear" in kinds,
        )
        is_float = source and metrics.is_float(values[source])
        return Trial(
            operation=Operation(
                name=main.op_type,
                module=program.module_of(main),
                node=main.name or None,
                dtype=got.dtype.name,
                shape=got.shape,
                ran_on=model.PROVIDER,
            ),
            scheme=scheme,
            given=Channels(values[source], axis) if is_float else None,
            expected=Channels(values[part.end], axis),
            got=got,
            weight=weight,
            rounded=stored[1] if stored else None,
            by_weight=by_weight,
            ranges=(self._range(source), self._range(part.end)),
        )

    def _quantiser(self, name: str) -> onnx.NodeProto | None:
        """The node with this tensor's scale. An output of the graph is only made from integers."""
        makers = (
            n for n in self._ours.nodes if n.op_type == "DequantizeLinear" and name in n.output
        )
        node = self._quantisers.get(name) or next(makers, None)
        is_fixed = (
            node and len(node.input) == 3 and self._ours.weights.keys() >= set(node.input[1:])
        )
        return node if is_fixed else None

    def _range(self, name: str) -> tuple[float, float] | None:
        if (node := self._quantiser(name)) is None:
            return None
        scale, zero = map(self._ours.array, node.input[1:])
        kind = np.iinfo(zero.dtype)
        return (kind.min - zero.item()) * scale.item(), (kind.max - zero.item()) * scale.item()

    def outputs(self, remedy: Remedy, chosen: Sequence[int]) -> metrics.Outputs:
        parts, nodes = [self._parts[n] for n in chosen], self._ours.nodes
        arrays: dict[str, Array] = {}
        if remedy is Remedy.LEFT_OUT:
            nodes = self._spliced(parts)
        elif remedy is Remedy.CALIBRATED:
            arrays = self._calibrated()
        else:
            nodes = list(map(program.copied, nodes))
            for part in parts:
                arrays |= self._per_channel(part, nodes)
        arrays |= self._biases(arrays)
        weights = {f"float {name}": tensor for name, tensor in self._theirs.weights.items()}
        weights = {name: _renamed(weights[name], name) for name in _reads(nodes) & weights.keys()}
        weights |= {name: numpy_helper.from_array(a, name) for name, a in arrays.items()}
        names = [output.name for output in self._ours.proto.graph.output]
        return model.numbers(
            names, list(self._ours.run(nodes, self._feeds, names, weights).values())
        )

    def _spliced(self, parts: Sequence[_Part]) -> list[onnx.NodeProto]:
        """The reference's nodes make the results of these parts."""
        nodes, ends = list(map(program.copied, self._ours.nodes)), {part.end for part in parts}
        sources = {
            part.end: part.rounded
            for part in self._parts
            if part.end not in ends and part.theirs[-1].op_type in _FOLDED
        }
        for node in nodes:
            node.output[:] = [f"unused {name}" if name in ends else name for name in node.output]
        for n, part in enumerate(parts):
            inner = {name for node in part.theirs for name in node.output} - {part.end}
            names = {**sources, **{name: f"float {n} {name}" for name in inner if name}}
            names |= {name: f"float {name}" for name in self._theirs.weights}
            for node in map(program.copied, part.theirs):
                node.name = ""
                node.input[:] = [names.get(name, name) for name in node.input]
                node.output[:] = [names.get(name, name) for name in node.output]
                nodes.append(node)
        return nodes

    def _calibrated(self) -> dict[str, Array]:
        arrays = {}
        for name, value in self._values.items():
            if node := self._quantiser(name):
                dtype = self._ours.array(node.input[2]).dtype
                kind, lowest = np.iinfo(dtype), min(0.0, float(value.min()))
                scale = max(float(value.max()) - lowest, -lowest, 1e-12) / (kind.max - kind.min)
                arrays[node.input[1]] = np.array(scale, np.float32)
                arrays[node.input[2]] = np.array(round(kind.min - lowest / scale), dtype)
        return arrays

    def _biases(self, changed: Mapping[str, Array]) -> dict[str, Array]:
        """These count in units of the input's scale times the weight's."""
        found, array = {}, self._ours.array
        for node in self._ours.nodes:
            for bias in node.input[_BIASES.get(node.op_type, len(node.input)) :][:1]:
                scales = node.input[1], node.input[4]
                ratio = math.prod(array(name) / changed.get(name, array(name)) for name in scales)
                found[bias] = np.round(array(bias) * ratio).astype(np.int32)
        return found

    def _per_channel(self, part: _Part, nodes: Nodes) -> dict[str, Array]:
        stored, weight = self._stored(part), self._channels(part)
        assert stored and weight
        name, _, is_turned = stored
        whole, scales = layers.per_channel(weight, 8)
        dtype = self._ours.array(f"{name}_quantized").dtype
        zero = 128 * (dtype.kind == "u")
        for node in nodes:
            if node.op_type == "DequantizeLinear" and node.input[0] == f"{name}_quantized":
                del node.attribute[:]
                node.attribute.append(helper.make_attribute("axis", weight.axis))
        zeros = np.full(len(scales), zero, dtype)
        if _is_dynamic_convolution(part):  # Its scales are applied to the result.
            scales, zeros = layers.along(scales, weight)[..., 0], zeros[0]
        return {
            f"{name}_quantized": ((whole.T if is_turned else whole) + zero).astype(dtype),
            f"{name}_scale": scales,
            f"{name}_zero_point": np.asarray(zeros),
        }

    def code(self, remedy: Remedy, chosen: Sequence[int]) -> tuple[str, ...]:
        parts = [self._parts[n] for n in chosen]
        if remedy is Remedy.PER_CHANNEL:
            is_static = any(
                map(_is_dynamic_convolution, parts)
            )  # The dynamic one ignores it there.
            return ("quantize_static(..., per_channel=True)" if is_static else "per_channel=True",)
        if remedy is Remedy.CALIBRATED or not all(part.main.name for part in parts):
            return ()
        # The dynamic quantiser renames a `Gemm` before it looks at this list.
        names = [
            part.main.name
            + "_MatMul" * any(n.name.startswith(f"{part.main.name}_MatMul") for n in part.ours)
            for part in parts
        ]
        return (f"nodes_to_exclude={names!r}",)


def _is_dynamic_convolution(part: _Part) -> bool:
    return any(node.op_type == "ConvInteger" for node in part.ours)


def _reads(nodes: Iterable[onnx.NodeProto]) -> Any:
    return dict.fromkeys(name for node in nodes for name in program.read_by(node)).keys()


def _renamed(tensor: onnx.TensorProto, name: str) -> onnx.TensorProto:
    other: onnx.TensorProto = program.copied(tensor)
    other.name = name
    return other
