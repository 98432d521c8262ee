"""Narrow a module that goes wrong under `torch.compile` to a few operations of its graph."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from firstfault.compare import lines
from firstfault.compare.backends.torch import running, tracing
from firstfault.compare.backends.torch.excerpt import Recorder
from firstfault.compare.backends.torch.running import Call, as_array
from firstfault.compare.backends.torch.tracing import Side
from firstfault.compare.metrics import Array
from firstfault.compare.saving import save_capsule
from firstfault.findings import Location
from firstfault.observations.divergence import Difference, Operation
from firstfault.watched import sites

_FRAME = re.compile(r'File "(.+)", line (\d+)')
# Half of such a pair, run alone, would change the state of this process.
_SWITCH = re.compile("autocast|grad_enabled|inference_mode")


@dataclass(frozen=True)
class Miscompiled:
    """A module or a graph, and its output that differs most when it is compiled alone."""

    side: Side
    output: str
    results: tuple[Array, Array]
    difference: Difference
    steps: tuple[Operation, ...] = ()  # Of a graph. Without the last, it compiles well.

    def saved(self, out: Path | None) -> str | None:
        if out is None:
            return None
        call, excerpt = running.private_inputs(self.side.call), None
        if self.output != running.GRADIENTS:
            model = running.fresh(self.side.model)
            with torch.no_grad(), Recorder() as recorder:
                result = model(*call.args, **call.kwargs)
            excerpt = recorder.excerpt(running.flattened(result)[self.output], is_compiled=True)
        operands = list(map(as_array, self.side.call.tensors().values()))
        return save_capsule(out, self.results, excerpt, operands)


def narrowed(side: Side, trial: Callable[[Side], Miscompiled | None]) -> Miscompiled | None:
    """`trial` compiles what it is given, and returns None if that agrees or cannot run."""
    try:
        graphs = (_Graph(graph, inputs, side, trial) for graph, inputs in _captured(side))
        return next(filter(None, (graph.shortest_wrong_part() for graph in graphs)), None)
    except Exception:  # Not every graph can be cut or interpreted; its module is still named.
        return None


def _captured(side: Side) -> list[tuple[fx.GraphModule, Call]]:
    found = []

    def capture(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if not any(_SWITCH.search(str(node.target)) for node in graph.graph.nodes):
            found.append((graph, running.private_inputs(Call.of(inputs))))
        return graph.forward

    def prepare(model: nn.Module) -> None:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend=capture, dynamic=False)

    with torch.compiler.set_stance("default"):  # A backend that is forced would replace ours.
        side.run(prepare=prepare)
    return found


class _Graph:
    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: Call,
        side: Side,
        trial: Callable[[Side], Miscompiled | None],
    ) -> None:
        self._graph, self._inputs, self._side, self._trial = graph, inputs, side, trial
        self._nodes = [n for n in graph.graph.nodes if n.op not in ("placeholder", "output")]
        self._tried: dict[tuple[int, int], Miscompiled | None] = {}

    def shortest_wrong_part(self) -> Miscompiled | None:
        """The first operation that spoils the graph, with the few before it that this takes."""
        count = len(self._nodes)
        if not count or not self._part(0, count):
            return None
        stop = bisect.bisect(range(count), False, lo=1, key=lambda n: bool(self._part(0, n)))
        width = 1
        while not (found := self._part(start := max(0, stop - width), stop)):
            width *= 2
        values = self._values(stop)
        made = ((n, running.tensors_in(values[n])) for n in self._nodes[start:stop])
        steps = tuple(_described(node, tensors[0]) for node, tensors in made if tensors)
        return replace(found, steps=steps) if steps else None

    def _part(self, start: int, stop: int) -> Miscompiled | None:
        """It returns only what later nodes read, so its kernels are fused as they were."""
        if (start, stop) not in self._tried:
            nodes, part = self._nodes[start:stop], fx.Graph()
            inner = set(nodes)
            given = dict.fromkeys(a for n in nodes for a in n.all_input_nodes if a not in inner)
            copies = {node: part.placeholder(node.name) for node in given}
            for node in nodes:
                copies[node] = part.node_copy(node, copies.__getitem__)
            part.output([copies[n] for n in nodes if n is nodes[-1] or set(n.users) - inner])
            values = self._values(start)
            call = Call(tuple(values[node] for node in given), {})
            side = replace(self._side, model=fx.GraphModule(self._graph, part), call=call)
            self._tried[start, stop] = self._trial(side)
        return self._tried[start, stop]

    def _values(self, stop: int) -> dict[fx.Node, Any]:
        runner = fx.Interpreter(self._graph)
        inputs = (node for node in self._graph.graph.nodes if node.op == "placeholder")
        runner.env = dict(zip(inputs, running.private_inputs(self._inputs).args, strict=True))
        with torch.no_grad(), running.seeded():
            for node in self._nodes[:stop]:
                runner.env[node] = runner.run_node(node)
        return runner.env


def _described(node: fx.Node, result: torch.Tensor) -> Operation:
    name = node.target if isinstance(node.target, str) else tracing.name_of(node.target)
    return replace(tracing.of_tensor(name, result), location=_location(node))


def _location(node: fx.Node) -> Location | None:
    frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    own = (frame for frame in frames if sites.owner(frame[0]) == sites.USER)
    return next((lines.relative(sites.locate(file, int(line))) for file, line in own), None)
