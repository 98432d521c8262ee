"""A few ONNX nodes as a capsule holds them: a model without weights, in protobuf's JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf import json_format  # type: ignore[import-untyped, unused-ignore]

from firstfault.compare.backends.onnx import model
from firstfault.compare.input_files import array_of
from firstfault.compare.job import one_line
from firstfault.compare.metrics import Array
from firstfault.compare.saving import Excerpt, stored
from firstfault.errors import UsageError
from firstfault.storage.capsule_folder import Program
from firstfault.storage.tensor_file import Stored

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
# These load a compiled model, or name a file.
_REFUSED = ("EPContext", "Snpe")


def excerpt_of(whole: onnx.ModelProto, operands: Mapping[str, Array]) -> Excerpt:
    for node in whole.graph.node:  # An exporter leaves its stack traces here.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    definition = json_format.MessageToDict(whole)
    tensors = {f"input.{n}": stored(array) for n, array in enumerate(operands.values())}
    return Excerpt(Program("onnxruntime", Runner.version, "cpu", definition), tensors)


class Runner:
    version, device = model.VERSIONS["onnxruntime"], "cpu"

    def __init__(self, program: Program) -> None:
        try:
            self._model = json_format.ParseDict(program.definition, onnx.ModelProto())
        except json_format.ParseError as error:
            raise UsageError(f"it holds no ONNX model: {one_line(error)}") from None
        local = {function.domain for function in self._model.functions}
        for part in _messages(self._model):
            if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location):
                raise UsageError("one of its tensors names a file")
            if isinstance(part, onnx.NodeProto) and (
                part.op_type in _REFUSED or part.domain not in (*_DOMAINS, *local)
            ):
                raise UsageError(f"`{part.op_type}` is not known to only compute on tensors")

    def run(self, operands: Mapping[str, Stored]) -> Array:
        inputs = enumerate(self._model.graph.input)
        feeds = {value.name: array_of(operands[f"input.{n}"]) for n, value in inputs}
        session = model.session(self._model.SerializeToString(), optimise=False)
        return np.asarray(session.run(None, feeds)[0])


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(part)
