"""One ggml node as a capsule holds it, and a graph of that node alone, built through ctypes.

The capsule names no library: the ggml that runs it is the one that this machine offers.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import os
import shutil
import struct
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from firstfault.compare.backends.ggml.child import Child, Tensor
from firstfault.compare.backends.ggml.library import Library, array_of
from firstfault.compare.metrics import Array
from firstfault.compare.saving import Excerpt
from firstfault.errors import UsageError
from firstfault.findings.finding import typed
from firstfault.storage.capsule_folder import Program
from firstfault.storage.tensor_file import Stored

# These fill a result of their own from their operands. Others write into a cache, or call a
# function whose address is among their parameters.
_ADMITTED = frozenset(
    """ADD ADD_ID ARGSORT CLAMP CONCAT CONT CONV_2D CONV_2D_DW CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D
    COS DIAG_MASK_INF DIV DUP FLASH_ATTN_EXT GET_ROWS GLU GROUP_NORM IM2COL L2_NORM LEAKY_RELU LOG
    MEAN MUL MUL_MAT MUL_MAT_ID NORM OUT_PROD PAD POOL_1D POOL_2D REPEAT RMS_NORM ROPE SCALE SIN
    SOFT_MAX SQR SQRT SUB SUM SUM_ROWS TIMESTEP_EMBEDDING UNARY UPSCALE""".split()  # noqa: SIM905
)
_LAST_OPERATION = "GLU"  # ggml does not say how many it has, and has them all by this one.
_STRIDES, _OPERATION, _SOURCES = 48, 80, 152  # Offsets in a ggml_tensor.
_PROGRAMS = ("whisper-cli", "llama-cli")
_CONTEXT_BYTES = 2**20


def excerpt_of(
    child: Child, node: Tensor, operands: Sequence[tuple[Tensor, bytes]]
) -> Excerpt | None:
    """`operands` are its sources, with their bytes as they were before it ran."""
    kind = child.library.op_name(node.op_number)
    if kind not in _ADMITTED:
        return None
    layouts = (
        {"type": t.type, "shape": list(t.shape), "strides": list(t.strides)} for t, _ in operands
    )
    definition = {
        "op": kind,
        "name": node.op,
        "type": node.type,
        "shape": list(node.shape),
        "parameters": list(node.parameters),
        "sources": [next(layouts) if address else None for address in node.slots],
    }
    slots = (n for n, address in enumerate(node.slots) if address)
    tensors = {
        f"input.{n}": Stored("uint8", (len(raw),), raw)
        for n, (_, raw) in zip(slots, operands, strict=True)
    }
    program = Program("ggml", child.library.version, node.backend, definition)
    return Excerpt(program, tensors, can_run_here=False)


class _Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("holds_no_data", c_bool))


class Runner:
    def __init__(self, program: Program) -> None:
        self._node = program.definition
        if (kind := typed(self._node, "op", str)) not in _ADMITTED:
            raise UsageError(f"`{kind}` is not known to only compute on tensors")
        path = _library_path()
        self._ggml, self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL), Library(path)
        self.version = self._library.version
        self._call("backend_load_all")
        if not self._call("backend_dev_count", returns=c_size_t) and os.path.isabs(path):
            self._call("backend_load_all_from_path", os.fsencode(os.path.dirname(path)))
        count = self._call("backend_dev_count", returns=c_size_t)
        devices = [self._call("backend_dev_get", c_size_t(n)) for n in range(count)]
        named = {self._text("backend_dev_name", device): device for device in devices}
        if program.device not in named:
            raise UsageError(
                f"its node ran on {program.device}, and this ggml has {', '.join(named)}; "
                "name another libggml.so in LD_PRELOAD"
            )
        self.device, self._device = program.device, named[program.device]

    def run(self, operands: Mapping[str, Stored]) -> Array:
        call, described = self._call, self._node
        context = call("init", _Settings(_CONTEXT_BYTES, None, True))
        node = self._tensor(context, described)
        _write(node, _OPERATION, "17i", self._number(described["op"]), *described["parameters"])
        if self._text("op_desc", node) != described["name"]:
            raise UsageError(f"this ggml numbers `{described['name']}` in another way")
        sources = {}
        for slot, layout in enumerate(described["sources"][:10]):
            if layout:
                source = sources[f"input.{slot}"] = self._tensor(context, layout)
                _write(source, _STRIDES, "4Q", *layout["strides"][::-1])
                _write(node, _SOURCES + 8 * slot, "Q", source.value)
        if any(self._size(t) != len(operands[name].data) for name, t in sources.items()):
            raise UsageError("an operand is not of the size that its layout gives")
        graph, backend = call("new_graph", context), call("backend_dev_init", self._device, None)
        call("build_forward_expand", graph, node)
        if not backend or not call("backend_supports_op", backend, node, returns=c_bool):
            raise UsageError(f"{self.device} does not run `{described['name']}` here")
        if not call("backend_alloc_ctx_tensors", context, backend):
            raise UsageError(f"{self.device} has no room for its tensors")
        for name, source in sources.items():
            raw = operands[name].data
            call("backend_tensor_set", source, raw, c_size_t(0), c_size_t(len(raw)))
        if status := call("backend_graph_compute", backend, graph, returns=c_int):
            raise UsageError(f"{self.device} fails on it with status {status}")
        result = ctypes.create_string_buffer(self._size(node))
        call("backend_tensor_get", node, result, c_size_t(0), c_size_t(len(result)))
        strides = struct.unpack("4Q", ctypes.string_at(node.value + _STRIDES, 32))[::-1]
        return array_of(
            self._library, described["type"], result, tuple(described["shape"]), strides
        )

    def _tensor(self, context: Any, layout: Mapping[str, Any]) -> Any:
        self._library.type(layout["type"])  # ggml would abort on one that it lacks.
        sizes = (ctypes.c_int64 * 4)(*layout["shape"][::-1])
        return self._call("new_tensor", context, layout["type"], 4, sizes)

    def _number(self, kind: str) -> int:
        number = 0
        while (name := self._library.op_name(number)) != kind:
            if name == _LAST_OPERATION:
                raise UsageError(f"this ggml has no `{kind}`")
            number += 1
        return number

    def _size(self, tensor: Any) -> int:
        return int(self._call("nbytes", tensor, returns=c_size_t))

    def _text(self, name: str, subject: Any) -> str:
        return str(self._call(name, subject, returns=c_char_p).decode())

    def _call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        function = getattr(self._ggml, f"ggml_{name}")
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result


def _write(tensor: Any, offset: int, layout: str, *values: int) -> None:
    raw = struct.pack(layout, *values)
    ctypes.memmove(tensor.value + offset, raw, len(raw))


def _library_path() -> str:
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    found = [path for path in preloaded if Path(path).name.startswith("libggml.so")]
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        folder = Path(program).resolve().parent
        for place in (folder, folder / "../lib", folder / "../ggml/src"):
            found += map(str, sorted(place.glob("libggml.so*")))
    if path := next(iter(found), None) or ctypes.util.find_library("ggml"):
        return path
    raise UsageError(
        "no ggml was found; put `whisper-cli` or `llama-cli` on the PATH, or name a libggml.so "
        "in LD_PRELOAD"
    )
