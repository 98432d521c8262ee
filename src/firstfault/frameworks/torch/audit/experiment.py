"""Run a trace with one thing changed, and see what follows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.base import private, structure, values
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.replay.running import (
    Run,
    Unfit,
    check_answer,
    check_shapes,
    is_close,
    may_steer,
    sample_of,
)
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.frameworks.torch.replay.tracer import Tracer
from firstfault.frameworks.torch.trace.graph import ModelInput, Node, Trace, ancestors
from firstfault.frameworks.torch.trace.script import Operation, Value
from firstfault.watched import events

Result = TypeVar("Result")
Switch = Callable[[Node, Any, Any], tuple[Any, Any]]  # Gives an operation other arguments.
Changes = Mapping[ModelInput, Tensor] | None
# Well above the rounding of a long sum, and far below any real effect; 4 for the narrow types.
_NOISE_IN_EPSILONS = {torch.float32: 100, torch.float64: 1e6}


@dataclass
class Reading:
    """One operation, as an experiment ran it."""

    node: Node
    operands: list[Tensor]
    result: Tensor | None

    @property
    def figure(self) -> float:
        """For a score: the loss, the mean squared difference, or the share that is equal."""
        assert self.result is not None
        result = self.result.float()
        return abs(float((result.square() if self.node.name == "sub" else result).mean()))


def as_it_ran(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs


def without_batch_statistics(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """With them, every input would affect every result."""
    if node.name == "batch_norm" and node.training:
        return args, {**kwargs, "training": False}
    layers = (m for root in modules_in(args[:1]) for m in structure.modules_of(root))
    if any(m.training and "running_mean" in private.tensors_of(m)["buffer"] for m in layers):
        raise Unfit("batch statistics are taken inside TorchScript")
    return args, kwargs


def as_in_evaluation(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Without dropout, too."""
    if node.name in Ops.RECURRENT:
        return tuple(0.0 if type(arg) is float else arg for arg in args), kwargs
    if "dropout" in node.name or "attention" in node.name:
        off = {"training": False, "train": False, "dropout_p": 0.0}
        return args, {name: off.get(name, value) for name, value in kwargs.items()}
    return without_batch_statistics(node, args, kwargs)


class Bench:
    """Runs the part of a trace that leads to a score, and reads that and the nodes in `also`."""

    def __init__(
        self, replayer: Replayer, trace: Trace, score: Score, also: Iterable[Node] = ()
    ) -> None:
        self._replayer = replayer
        self._trace = trace
        self.score = score
        goal = score.node
        self._wanted = {goal, *also}
        self._reads = {node for node in ancestors([goal]) if node.function.kind is Kind.READ}
        self._nodes = _needed_for(trace, self._wanted | self._reads, goal)
        self._last_use = {v: node for node in self._nodes for v in node.operation.operands}

    def conduct(
        self, subject: str, work: Callable[[Bench], Result], deciding: Iterable[str] = ()
    ) -> Result | None:
        """None unless the trace gives the program's own result. Then `deciding` is not checked."""
        try:
            self._check_runnable()
            control = self.read(switch=as_it_ran).operands
            for then, now in zip(self.score.node.samples, map(sample_of, control), strict=False):
                if then is None or now is None or not is_close(then, now):
                    raise Unfit("its trace does not give the program's own result")
            return work(self)
        except Unfit as unfit:
            self._replayer.process.not_checked(f"{subject}, as {unfit}")
            for rule in deciding:
                self._replayer.process.channel.send(events.Inconclusive(rule))
            return None

    def run(
        self, changes: Changes = None, switch: Switch = without_batch_statistics
    ) -> dict[Node, Reading]:
        readings = {}
        with ExitStack() as stack:
            sandbox = stack.enter_context(Sandbox())
            tracer = Tracer(lambda module: Names(()), sandbox, follows=False, sees_calls=False)
            if not any(node.function.kind is Kind.BACKWARD for node in self._nodes):
                # The same kernels as with gradients, and none of their memory.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing))
            stack.enter_context(self._replayer.tracing(tracer))
            run = Run(tracer, sandbox)
            for node in self._nodes:
                given = {id(g.ref): t for g, t in (changes or {}).items() if g.call is node.call}
                if reading := self._operate(run, node, given, switch):
                    readings[node] = reading
        return readings

    def read(self, changes: Changes = None, switch: Switch = without_batch_statistics) -> Reading:
        return self.run(changes, switch)[self.score.node]

    def _operate(
        self, run: Run, node: Node, given: Mapping[int, Tensor], switch: Switch
    ) -> Reading | None:
        operation, earlier = node.operation, {}
        with private.without_dispatch_modes():
            for value in operation.operands:
                if value not in run:
                    run[value] = _outside(run, value)
                changed = given.get(id(value.ref))
                if changed is not None and value not in earlier:
                    earlier[value], run[value] = run[value], changed
        try:
            args, kwargs, result = run.operate(operation, lambda *given: switch(node, *given))
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit(f"`{node.name}` raised {type(error).__name__}") from None
        check_shapes(operation, result)
        if node in self._reads or may_steer(operation):
            check_answer(operation, result)
        for value in operation.operands:
            if value in earlier and value not in operation.results:
                run[value] = earlier[value]
            if self._last_use[value] is node:
                run.release(value)
        if node not in self._wanted:
            return None
        operands = [t.detach().clone() for t in values.tensors_in([args, kwargs])[:2]]
        made = next((t.detach().clone() for t in values.tensors_in(result)), None)
        return Reading(node, operands, made)

    def _check_runnable(self) -> None:
        if self._trace.is_sharded:
            raise Unfit("the model is sharded")
        for node in self._nodes:
            if node.function.kind is Kind.GET_GRAD or node.name == "backward":
                raise Unfit("the loss depends on the gradients of an earlier pass")
            if node.name in Ops.RECURRENT and node.training and torch.cuda.is_initialized():
                raise Unfit("a second run would reseed cuDNN's dropout")


def _needed_for(trace: Trace, roots: set[Node], last: Node) -> list[Node]:
    """What they depend on, with what was written into that, and what may have steered a module."""
    chosen: list[Node] = []
    needed: set[Value] = set()
    memory: set[int] = set()
    calls = {node.call for node in ancestors(roots)}
    for node in reversed(trace.nodes[: last.number + 1]):
        operation = node.operation
        if (
            node in roots
            or (not needed.isdisjoint(operation.results) and _computes(operation))
            or (_computes(operation) and any(value.memory in memory for value in operation.writes))
            or (node.module_ref and node.call in calls and may_steer(operation))
        ):
            chosen.append(node)
            needed.update(operation.operands)
            memory.update(value.memory for value in operation.operands)
    return chosen[::-1]


def _computes(operation: Operation) -> bool:
    return operation.function.name not in ("register_hook", "retain_grad")


def _outside(run: Run, value: Value) -> Tensor:
    if value.copy is not None:
        return run.copy_of(value).requires_grad_(value.needs_grad)
    live = run.borrow(value)
    if not values.is_trained_leaf(live) and private.version_of(live) != value.version:
        raise Unfit("a large tensor has been overwritten since")
    return live


def _nothing(tensor: Any) -> Any:
    return None


def differs(before: Tensor, after: Tensor) -> Tensor:
    """Which elements changed by more than another order of summation could explain."""
    if not before.is_floating_point():
        return before != after
    noise = torch.finfo(before.dtype).eps * _NOISE_IN_EPSILONS.get(before.dtype, 4)
    before, after = (t.double().nan_to_num(0.0, 0.0, 0.0) for t in (before, after))
    return (before - after).abs() > noise * before.abs().mean()
