"""For each module, how far an update moves it and how many of its units are dead."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step
from firstfault.frameworks.torch.base import device, structure, values
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.trace.graph import Node, Trace
from firstfault.watched import events
from firstfault.watched.identity import IdentityMap

_MOST_MODULES = 64  # A page shows no more.
_SAMPLED = 256  # Elements of each module's largest weight: a ratio is then right to about 5%.
_APART = 16  # Updates between two measurements, however long an audit lasts.


class Layers(Check):
    """Not a check: these figures are only shown. On a device they are never waited for."""

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._names: IdentityMap[str] = IdentityMap()
        self._indexed: IdentityMap[bool] = IdentityMap()
        self._next: IdentityMap[int] = IdentityMap()  # For each optimizer's history.
        self._before: dict[str, tuple[Tensor, Tensor]] = {}
        self._pending: list[tuple[device.Transfer, Callable[[list[float]], None]]] = []

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        if step is None:
            return
        self._index({node.call for node in trace.nodes})
        dead: dict[str, Tensor] = {}
        for node in trace.nodes:
            if node.idle is not None and "relu" in node.name and (name := self._feeding(node)):
                dead.setdefault(name, node.idle)
        if not (0 < step.update.step < 4):
            self._send(step.update.step, dead, 1)

    def before_update(self, step: Step) -> None:
        self._deliver()
        if step.update.step < (self._next.get(step.history) or 1):
            return
        self._next.put(step.history, step.update.step + _APART - (step.update.step == 1))
        own = {id(parameter) for parameter in step.parameters if parameter.grad is not None}
        for module, name in self._names.items():
            held = [p for p in structure.own_parameters(module).values() if id(p) in own]
            weight = max(held, key=Tensor.numel, default=None)
            if weight is not None and _is_plain(weight) and len(self._before) < _MOST_MODULES:
                view = weight.detach().view(-1)[:: weight.numel() // _SAMPLED | 1]
                self._before[name] = view, view.clone()

    def after_update(self, update: Update) -> None:
        before, self._before = self._before, {}
        sizes = {
            name: (now - then).float().norm() / then.float().norm()
            for name, (now, then) in before.items()
        }
        self._send(update.step, sizes, 0)

    def on_rest(self) -> None:
        self._deliver()

    def finish(self) -> None:
        self._deliver()

    def forget_tensors(self) -> None:
        self._before = {}

    def _index(self, calls: set[Call | None]) -> None:
        roots = [
            m
            for call in calls
            if call and call.training is not None
            for m in modules_in(call.args[:1])
        ]
        if new := [root for root in roots if not self._indexed.get(root)]:
            names = Names(modules=new)
            for root in new:
                self._indexed.put(root, True)
                for module in filter(structure.own_parameters, structure.modules_of(root)):
                    self._names.put(module, names.module(module))

    def _feeding(self, unit: Node) -> str | None:
        """The nearest module with weights before it."""
        node: Node | None = unit
        while node and not any(edge.parameter for edge in node.inputs):
            node = node.inputs[0].node if node.inputs else None
        module: nn.Module | None = node.module if node else None
        return None if module is None else self._names.get(module)

    def _send(self, step: int, figures: dict[str, Tensor], column: int) -> None:
        place = next((figure.device for figure in figures.values()), None)
        figures = dict(
            [item for item in figures.items() if item[1].device == place][:_MOST_MODULES]
        )
        if place is None or not (place.type == "cpu" or device.can_transfer_from(place)):
            return

        def send(numbers: list[float]) -> None:
            known = ((n, x) for n, x in zip(figures, numbers, strict=True) if x - x == 0)
            rows: dict[str, tuple[float | None, float | None]]
            rows = {name: (None, x) if column else (x, None) for name, x in known}
            self.run.process.channel.send(events.ModulesMeasured(step, rows))

        self._pending.append((device.Transfer(torch.stack(list(figures.values()))), send))
        self._deliver()

    def _deliver(self) -> None:
        while self._pending and self._pending[0][0].is_there():
            transfer, send = self._pending.pop(0)
            send(transfer.numbers())


def _is_plain(weight: Tensor) -> bool:
    is_float = type(weight) in values.PLAIN and values.floats(weight) is weight
    return is_float and weight.is_contiguous() and weight.numel() > 0
