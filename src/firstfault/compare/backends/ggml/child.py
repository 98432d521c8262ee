"""A ggml program that is held at each node of its graphs, by shim.c."""

from __future__ import annotations

import functools
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from firstfault.compare.backends.ggml.library import PLAIN_TYPES, Library, array_of
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError
from firstfault.observations.divergence import Operation

BEFORE, AFTER, END = "B", "A", "E"
_MESSAGE = struct.Struct("=QQ")
# ggml_tensor, then its size in bytes and the names of its operation, type and backend.
_DESCRIPTION = struct.Struct("=i4xQ4q4Qi16ii10QQQQ64s16xQ64s64s64s")
_GREETING = struct.Struct("=Q4096s4096s")
_VIEWS = frozenset(["NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"])
_INPUT_FLAG = 1
_LONGEST_TEXT = 2**16


@dataclass(frozen=True)
class Tensor:
    address: int
    name: str
    op: str
    type: int
    type_name: str
    shape: tuple[int, ...]  # In NumPy's order, as are the strides.
    strides: tuple[int, ...]
    size: int  # In bytes.
    data: int
    slots: tuple[int, ...]  # The addresses of its operands, and 0 for each that it lacks.
    op_number: int
    base: int  # What it is a view of, or else itself.
    backend: str
    parameters: tuple[int, ...]
    is_input: bool

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(filter(None, self.slots))

    @property
    def is_weight(self) -> bool:
        """Or a cache: no node of this graph makes it, and the program does not feed it in."""
        return self.op == "NONE" and not self.is_input

    @property
    def is_view(self) -> bool:
        return self.op in _VIEWS

    def overlaps(self, other: Tensor) -> bool:
        return self.data < other.data + other.size and other.data < self.data + self.size

    def operation(self, graph: int) -> Operation:
        shape = self.shape[next((n for n, size in enumerate(self.shape) if size != 1), 3) :]
        dtype = PLAIN_TYPES.get(self.type_name, self.type_name)
        node = f"graph {graph}: {self.name}"
        return Operation(name=self.op, node=node, dtype=dtype, shape=shape, ran_on=self.backend)


def build_shim(scratch: Path) -> Path:
    if sys.platform != "linux":
        raise UsageError("ggml programs can be compared on Linux only")
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if compiler is None:
        raise UsageError("hooking ggml needs a C compiler; run `apt-get install gcc`")
    target, source = scratch / "shim.so", Path(__file__).with_name("shim.c")
    if any(character in str(target) for character in " :"):
        raise UsageError(f"LD_PRELOAD cannot name {target}; set TMPDIR to a path with no space")
    done = subprocess.run(
        [compiler, "-O2", "-shared", "-fPIC", "-o", str(target), str(source), "-ldl"],
        capture_output=True,
        text=True,
        errors="replace",
        env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
    )
    if done.returncode:
        raise UsageError(f"{compiler} cannot build the ggml hook: {done.stderr.strip()[:300]}")
    return target


_library = functools.cache(Library)


class Child:
    """Of the devices other than the CPU it sees only `device`, or all if that is None."""

    def __init__(self, command: Sequence[str], shim: Path, device: str | None) -> None:
        self.devices: list[str] = []
        self.library: Library
        self.graphs = 0  # Those that it has computed.
        self._name = Path(command[0]).name
        self._socket, theirs = socket.socketpair()
        self._stream = self._socket.makefile("rb")
        self._out, self._log = (tempfile.TemporaryFile(dir=shim.parent) for _ in range(2))  # noqa: SIM115
        variables = {
            **os.environ,
            "LD_PRELOAD": f"{shim} {os.environ.get('LD_PRELOAD', '')}".strip(),
            "FIRSTFAULT_GGML_SOCKET": str(theirs.fileno()),
            **({} if device is None else {"FIRSTFAULT_GGML_DEVICE": device}),
        }
        variables.setdefault("OMP_WAIT_POLICY", "passive")  # Several of these take turns.
        variables["GGML_VK_DISABLE_GRAPH_OPTIMIZE"] = "1"  # It would reorder the nodes.
        with theirs:
            try:
                self._process = subprocess.Popen(
                    command,
                    env=variables,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._out,
                    stderr=self._log,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for file in (self._stream, self._socket, self._out, self._log):
            file.close()

    def stops(self) -> Iterator[tuple[str, Tensor | None]]:
        """The program waits at each. END follows a graph, and has no tensor."""
        while len(raw := self._stream.read(_MESSAGE.size)) == _MESSAGE.size:
            event, address = _MESSAGE.unpack(raw)
            if address and not self.devices:
                self._greet(address)
            self.graphs += chr(event) == END
            yield chr(event), self.describe(address) if address else None
            self._ask("C")
        self._check_ending()
        if not self.devices:
            raise UsageError(
                f"{self._name} ended without computing a ggml graph{self._last_words()}; "
                "it must be linked to ggml as a shared library"
            )

    def finish(self) -> str:
        """Let it run free to its end. Returns what it printed."""
        with suppress(UsageError):
            self._ask("F")
        with suppress(OSError):  # It may have ended with the request unread.
            while len(raw := self._stream.read(_MESSAGE.size)) == _MESSAGE.size:
                self.graphs += chr(_MESSAGE.unpack(raw)[0]) == END
        self._check_ending()
        self._out.seek(0)
        return " ".join(self._out.read(_LONGEST_TEXT).decode(errors="replace").split())

    def describe(self, address: int) -> Tensor:
        fields = _DESCRIPTION.unpack(self._ask("D", address, _DESCRIPTION.size))
        base, _, data, name, size, op, type_name, backend = fields[38:]
        return Tensor(
            address=address,
            name=_text(name),
            op=_text(op),
            type=fields[0],
            type_name=_text(type_name),
            shape=fields[2:6][::-1],
            strides=fields[6:10][::-1],
            size=size,
            data=data,
            slots=fields[28:38],
            op_number=fields[10],
            base=base or address,
            backend=_text(backend),
            parameters=fields[11:27],
            is_input=bool(fields[27] & _INPUT_FLAG),
        )

    def read(self, tensor: Tensor) -> bytes:
        return self._ask("R", tensor.address, tensor.size) if tensor.size else b""

    def write(self, tensor: Tensor, raw: bytes | bytearray) -> None:
        if tensor.size:
            self._ask("W", tensor.address, payload=raw)

    def hash(self, tensor: Tensor) -> bytes:
        return self._ask("H", tensor.address, 8) if tensor.size else b""

    def widen(self, tensor: Tensor) -> None:
        """Ask for float32 sums in a matrix product or a flash attention."""
        self._ask("P", tensor.address)

    def array(self, tensor: Tensor, raw: bytes | bytearray | None = None) -> Array:
        raw = self.read(tensor) if raw is None else raw
        if not tensor.size:
            return np.zeros(0, np.float32)
        return array_of(self.library, tensor.type, raw, tensor.shape, tensor.strides)

    def _greet(self, address: int) -> None:
        fits, devices, library = _GREETING.unpack(self._ask("G", address, _GREETING.size))
        if not fits:
            raise UsageError(
                f"{self._name} has a ggml whose tensors are laid out in an unknown way"
            )
        self.devices, self.library = _text(devices).split(), _library(_text(library))

    def _ask(
        self, request: str, address: int = 0, size: int = 0, payload: bytes | bytearray = b""
    ) -> bytes:
        with suppress(OSError):
            self._socket.sendall(_MESSAGE.pack(ord(request), address))
            if payload:
                self._socket.sendall(payload)
            if len(answer := self._stream.read(size)) == size:
                return answer
        self._check_ending()
        raise UsageError(f"{self._name} ended in the middle of a graph")

    def _check_ending(self) -> None:
        if status := self._process.wait():
            how = f"signal {-status}" if status < 0 else f"status {status}"
            raise UsageError(f"{self._name} ended with {how}{self._last_words()}")

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LONGEST_TEXT))
        lines = list(
            filter(None, map(str.strip, self._log.read().decode(errors="replace").splitlines()))
        )
        errors = [line for line in lines if "error" in line.lower() or "fail" in line.lower()]
        return f" ({'; '.join(errors[:2] or lines[-1:])[:300]})" if lines else ""


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")
