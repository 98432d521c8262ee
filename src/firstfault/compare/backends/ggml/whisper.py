"""whisper.cpp, through its own `whisper-cli`."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from firstfault.compare import input_files, metrics
from firstfault.compare.alignment.program import Node, Observer, Result
from firstfault.compare.backends.ggml import library
from firstfault.compare.backends.ggml.child import BEFORE, END, Child, Tensor
from firstfault.compare.backends.ggml.excerpt import excerpt_of
from firstfault.compare.backends.ggml.library import PLAIN_TYPES, Library
from firstfault.compare.job import Job
from firstfault.compare.metrics import Array
from firstfault.compare.saving import Excerpt
from firstfault.errors import UsageError

RATE = 16_000
ENCODER, LOGITS = "encoder_last_hidden_state", "logits"
_OUTPUTS = {1: ENCODER, 3: LOGITS}  # The last node of these graphs.
_LARGEST_NODE = 2**23  # Attention matrices, which a fused kernel never shows.
_COPIES = ("CONT", "CPY", "DUP")
_MOST_THREADS = 4


def program() -> str:
    if found := shutil.which("whisper-cli"):
        return found
    raise UsageError(
        "whisper.cpp's `whisper-cli` is not on the PATH; run "
        "`conda install -c conda-forge whisper.cpp`, or add your own build's folder"
    )


def sound(given: Any, job: Job) -> Path:
    """As whisper.cpp wants it: one channel at 16 kHz."""
    if given is not None and not isinstance(given, Path):
        raise UsageError("the input of a whisper.cpp model is a sound file")
    samples = input_files.read_sound(given, RATE) if given else input_files.made_sound(RATE)
    padded = np.pad(samples, (0, max(0, 2 * RATE - samples.size)))  # It skips a shorter clip.
    input_files.write_wav(path := job.scratch / "input.wav", padded, RATE)
    return path


def command(model: Path, wav: Path, *, flash_attention: bool) -> list[str]:
    """Greedy and without fallback, so that the transcript does not depend on chance."""
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        threads = int(asked)
    files = ["-m", str(model.absolute()), "-f", str(wav), "-t", str(threads)]
    options = ["-nt", "-nf", "-bs", "1", "-bo", "1", "-fa" if flash_attention else "-nfa"]
    return [program(), *files, *options]


@dataclass
class Glimpse:
    """What one run was given and what it gave, up to the first tokens."""

    library: Library
    floor: float = metrics.HALF
    inputs: dict[str, Array] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    ends: list[int] = field(default_factory=list)
    text: str = ""


@dataclass(frozen=True)
class WhisperProgram:
    """The encoder and the decoder's first step, on the CPU."""

    command: list[str]
    shim: Path

    def run(self, observer: Observer) -> Result:
        seen = self.glimpse(observer)
        return Result(seen.outputs, tuple(seen.ends))

    def excerpt(self, indices: Sequence[int]) -> Excerpt | None:
        """Of the last node alone, and only if those before it merely copy."""
        is_alone = True

        def observe(node: Node, array: Array) -> None:
            nonlocal is_alone
            if node.index in indices[:-1] and not node.is_view:
                is_alone = False

        with Child(self.command, self.shim, "CPU") as child:
            walk = _Walk(child, observe)
            for event, tensor in child.stops():
                walk.step(event, tensor)
                if event == BEFORE and tensor and walk.count == indices[-1] and _is_shown(tensor):
                    operands = [(t, child.read(t)) for t in map(child.describe, tensor.sources)]
                    return excerpt_of(child, tensor, operands) if is_alone else None
        return None

    def glimpse(self, observer: Observer | None = None, *, transcribe: bool = False) -> Glimpse:
        with Child(self.command, self.shim, "CPU") as child:
            walk = _Walk(child, observer)
            for event, tensor in child.stops():
                if walk.step(event, tensor) > max(_OUTPUTS):
                    break
            else:
                raise UsageError("whisper.cpp ended before it had decoded anything")
            seen = Glimpse(child.library, walk.floor, walk.inputs, walk.outputs, walk.ends)
            return replace(seen, text=child.finish()) if transcribe else seen


def _is_shown(tensor: Tensor) -> bool:
    return not tensor.is_view and math.prod(tensor.shape) <= _LARGEST_NODE


class _Walk:
    def __init__(self, child: Child, observer: Observer | None) -> None:
        self._child, self._observer = child, observer
        self._makers: dict[int, tuple[int, ...]] = {}  # By a tensor's address.
        self._graph = self.count = 0
        self._last: Tensor | None = None
        self.floor = metrics.HALF
        self.inputs: dict[str, Array] = {}
        self.outputs: dict[str, Array] = {}
        self.ends: list[int] = []

    def step(self, event: str, tensor: Tensor | None) -> int:
        """Returns the number of graphs that are done."""
        if event == END or tensor is None:
            if self._last and self._graph in _OUTPUTS:
                rows = self._child.array(self._last)[0]
                if _OUTPUTS[self._graph] == LOGITS:
                    rows = rows[:, -1] - rows[:, -1].mean()  # A common shift means nothing.
                self.outputs[_OUTPUTS[self._graph]] = rows
                self.ends += self._makers.get(self._last.address, ())
            self._graph += 1
        elif event == BEFORE:
            for source in map(self._child.describe, tensor.sources):
                self.floor = max(self.floor, library.roundoff(source.type_name))
                if source.op == "NONE" and source.base != source.address:
                    # A view that is no node, by which a graph reads the result of an earlier one.
                    self._makers[source.address] = self._makers.get(source.base, ())
                if source.is_input and source.name not in self.inputs:
                    self.inputs[source.name] = self._child.array(source)
                    self._makers[source.address] = self._show(source, (), is_input=True)
        else:
            self._after(tensor)
        return self._graph

    def _after(self, tensor: Tensor) -> None:
        sources = [tensor.base] if tensor.is_view and not tensor.sources else tensor.sources
        parents = tuple(dict.fromkeys(n for s in sources for n in self._makers.get(s, ())))
        if _is_shown(tensor):
            parents, self._last = self._show(tensor, parents), tensor
        self._makers[tensor.address] = parents
        if not tensor.is_view:  # It may have written into a cache.
            self._makers[tensor.base] = parents

    def _show(self, tensor: Tensor, parents: tuple[int, ...], is_input: bool = False) -> tuple[int]:
        operation = replace(tensor.operation(self._graph), is_stored=is_input)
        node = Node(self.count, operation, parents, tensor.op in _COPIES, is_input)
        self.count += 1
        if self._observer:
            raw = bytearray(self._child.read(tensor))
            array = self._child.array(tensor, raw)
            replacement = self._observer(node, array.reshape(operation.shape))
            if replacement is not None and tensor.type_name in PLAIN_TYPES:
                array[...] = replacement.reshape(array.shape)
                self._child.write(tensor, raw)
        return (node.index,)
