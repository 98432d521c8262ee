"""One traced step, kept with its batch so that it can be run on any weights.

Its operations are called directly. They get only copies and detached weights, so unlike a replay
they need no tracer, and are about as fast as the program's own.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit.learning.goals import Goal, Marks, goal_of
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.base import device, private, randomness, values
from firstfault.frameworks.torch.base.encoding import Missing, Ref, decode
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.replay.room import if_it_fits, is_out_of_memory
from firstfault.frameworks.torch.replay.running import Unfit, as_recorded
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.frameworks.torch.trace.graph import Node, Trace, origin
from firstfault.frameworks.torch.trace.script import Operation, Value, call_module
from firstfault.watched.sites import Site

Tensors = dict[int, Tensor]  # By the id of the weak reference to the program's own.
# What an operation costs to call, and an element to write, in multiplications; measured on a CPU.
_PER_OPERATION, _PER_ELEMENT = 2**18, 16
_SAME_LOSS = 0.02  # Half precision, summed in another order, is off by less.


class Layer(NamedTuple):
    """An operation with a weight matrix."""

    operation: Operation
    module: Ref | None
    matrix: Value


class Outcome(NamedTuple):
    loss: Tensor
    marks: Marks | None
    seen: Tensors  # The results that were asked for.


class Lesson:
    def __init__(self, trace: Trace, scores: list[Score], step: int, *, is_scaled: bool) -> None:
        """Raises `Unfit` for a step that cannot be run without the program's Python."""
        self.step = step
        self.loss: float | None = None  # As the program had it.
        self.site: Site | None = None  # Of its update.
        self.idle: dict[int, Tensor] = {}  # The share of such units, by the operation's place.
        roots = _roots(trace, is_scaled)
        self._roots = [node.operation.results[0] for node in roots]
        self.goal: Goal | None = goal_of(scores, roots)
        self.is_drawn = any(map(_is_drawn, scores))
        self.weights: dict[int, Value] = {}
        self.preparing: list[Operation] = []  # Those that no weight has a part in.
        self.operations: list[Operation] = []
        self.layers: list[Layer] = []
        self.work = 0
        computed: set[Value] = set()
        homes = {v.memory for n in trace.nodes for v in n.operation.operands if _is_weight(v)}
        for node in _needed(trace, roots):
            operation = node.operation
            held = {id(v.ref): v for v in operation.operands if _is_weight(v)}
            _check(node, homes)
            if not held and computed.isdisjoint(operation.operands):
                self.preparing.append(operation)
                continue
            self.weights |= held
            if node.idle is not None:
                self.idle[len(self.operations)] = node.idle
            self.operations.append(operation)
            computed.update(operation.results, operation.writes)
            matrices = [value for value in held.values() if len(value.shape) > 1]
            if matrices:
                self.layers.append(Layer(operation, node.module_ref, matrices[0]))
            self.work += _work(operation, matrices)
        made = {v for op in self.operations for v in op.results if v not in op.operands}
        used = (value for op in self.operations for value in op.operands if value not in made)
        self.given = [value for value in dict.fromkeys(used) if id(value.ref) not in self.weights]
        outside = (v for op in (*self.preparing, *self.operations) for v in op.operands)
        self._copies = {id(v.ref): v.copy for v in outside if v.copy is not None}
        self._batch: Tensors | None = None

    @property
    def nbytes(self) -> int:
        held = (*self._copies.values(), *(self._batch or {}).values())
        return sum(tensor.nbytes for tensor in held if tensor.layout is torch.strided)

    @property
    def batch(self) -> Tensors:
        """All that enters the model and the loss, as it is once the step has prepared it."""
        return self.prepare() if self._batch is None else self._batch

    def prepare(self) -> Tensors:
        self._batch = self._prepare({})
        return self._batch

    def shed(self) -> None:
        """Keep the batch, and not the data that it was taken from."""
        self._batch, self._copies = self.batch, {}

    def on(self, batch: Tensors) -> Lesson:
        other = copy.copy(self)
        other._batch = {**self.batch, **batch}
        return other

    def prepared_from(self, found: Tensors) -> Lesson:
        """The same step, with these in place of some tensors that it was given or prepared."""
        return self.on(self._prepare(found))

    def live_weights(self) -> Tensors:
        live = {key: value.ref() for key, value in self.weights.items()}
        if any(weight is None or not values.is_dense(weight) for weight in live.values()):
            raise Unfit("a weight is gone")
        return {key: weight.detach() for key, weight in live.items() if weight is not None}

    def run(
        self, weights: Tensors, watched: Iterable[Operation] = (), skipped: int | None = None
    ) -> Outcome:
        """The operation whose number is `skipped` hands its operand on as it is."""
        held, seen = self._forward(weights, {op.number for op in watched}, skipped)
        return Outcome(self._loss(held), self.goal.marks(held) if self.goal else None, seen)

    def blank_marks(self) -> Marks | None:
        """Its targets beside predictions of 0, which takes no run of the model."""
        held = dict(self.batch)
        for predicted, target in self.goal.pairs if self.goal else ():
            if id(target.ref) not in held:
                raise Unfit("a tensor was made out of sight")
            held[id(predicted.ref)] = held[id(target.ref)].new_zeros(()).expand(predicted.shape)
        return self.goal.marks(held) if self.goal else None

    def loss_of(self, weights: Tensors, skipped: int | None = None) -> Tensor:
        return self._loss(self._forward(weights, set(), skipped)[0])

    def _loss(self, held: Tensors) -> Tensor:
        first, *others = (held[id(root.ref)] for root in self._roots)
        return sum(others, first)

    def _forward(
        self, weights: Tensors, watched: set[int], skipped: int | None
    ) -> tuple[Tensors, Tensors]:
        batch = self.batch
        held, seen = {**batch, **weights}, {}
        for operation in self.operations:
            if operation.number == skipped:
                held[id(operation.results[0].ref)] = held[id(operation.operands[0].ref)]
                continue
            for key in (id(value.ref) for value in operation.writes):
                if key in batch and held[key] is batch[key]:
                    held[key] = held[key].clone()
            _operate(operation, held)
            if operation.number in watched:
                seen[operation.number] = held[id(operation.results[0].ref)].detach().clone()
        return held, seen

    def check(self, weights: Tensors) -> Outcome:
        """With the weights that the program had, it must give the program's loss."""
        outcome = self.run(weights)
        loss = math.nan if self.loss is None else self.loss
        if not math.isclose(float(outcome.loss), loss, rel_tol=_SAME_LOSS, abs_tol=1e-9):
            raise Unfit("its trace does not give the program's own result")
        return outcome

    def _prepare(self, found: Tensors) -> Tensors:
        wanted, operations = set(self.given), []
        for operation in reversed(self.preparing):
            makes = {v for v in (*operation.results, *operation.writes) if id(v.ref) not in found}
            memory = {v.memory for v in wanted if id(v.ref) not in found}
            if makes & wanted or any(value.memory in memory for value in operation.writes):
                operations.append(operation)
                wanted.update(operation.operands)
        written = {value.memory for operation in operations for value in operation.writes}
        held: Tensors = {}
        for value in wanted:
            key = id(value.ref)
            if key in found or value.is_outside:
                tensor = found[key] if key in found else self._outside(value)
                held[key] = tensor.detach().clone() if value.memory in written else tensor.detach()
        for operation in reversed(operations):
            _operate(operation, held)
        return {id(value.ref): held[id(value.ref)].detach().clone() for value in self.given}

    def _outside(self, value: Value) -> Tensor:
        live = self._copies.get(id(value.ref))
        if live is None:
            live = value.ref()
            if live is None or private.version_of(live) != value.version:
                raise Unfit("a large tensor that the step used is gone, or has been overwritten")
        return live


@contextmanager
def apart(lessons: Iterable[Lesson]) -> Iterator[None]:
    """For running lessons. Raises `NoRoom` or `Unfit` where they cannot be."""
    with Sandbox() as sandbox, if_it_fits(), as_recorded(False, ()), _without_users_hooks():
        for lesson in lessons:
            operations = (*lesson.preparing, *lesson.operations)
            sandbox.protect_generators({g for op in operations for g, _ in op.random})
        yield


def _without_users_hooks() -> AbstractContextManager[object]:
    """Those that pack saved tensors are the program's Python."""
    if not private.packs_saved_tensors():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


def _operate(operation: Operation, held: Tensors) -> None:
    is_plain = not operation.autocast and (operation.grad or not torch.is_grad_enabled())
    grad = operation.grad and torch.is_grad_enabled()
    try:
        args, kwargs = decode((operation.args, operation.kwargs), lambda ref: held[id(ref)])
        if operation.random:
            randomness.restore(list(operation.random))
        with nullcontext() if is_plain else as_recorded(grad, operation.autocast):
            result = operation.callee(*args, **kwargs)
    except (KeyError, Missing):
        raise Unfit("a tensor was made out of sight") from None
    except (RuntimeError, IndexError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise Unfit(f"`{operation.function.name}` raised {type(error).__name__}") from None
    for value, tensor in zip(operation.results, values.tensors_in(result), strict=False):
        held[id(value.ref)] = tensor


def _roots(trace: Trace, is_scaled: bool) -> list[Node]:
    roots = []
    for backward in trace.backwards:
        root = backward.inputs[0].node if backward.inputs else None
        if root and is_scaled and root.name == "mul":
            root = root.inputs[0].node
        if backward.name != "backward" or not (root and root.operation.results):
            raise Unfit("its loss was made out of sight, or depends on gradients")
        if math.prod(root.shape) != 1:
            raise Unfit("its loss is not one number")
        roots.append(root)
    if not roots or trace.is_sharded:
        raise Unfit("the model is sharded, or no backward pass was seen")
    return roots


def _needed(trace: Trace, roots: list[Node]) -> list[Node]:
    """What they depend on, with what was written into that."""
    chosen: list[Node] = []
    needed = {root.operation.results[0] for root in roots}
    memory: set[int] = set()
    for node in reversed(trace.nodes[: max(root.number for root in roots) + 1]):
        operation = node.operation
        writes = any(v.memory in memory and not _is_weight(v) for v in operation.writes)
        makes = any(v in needed and not _is_weight(v) for v in operation.results)
        if (writes or makes) and node.name not in ("register_hook", "retain_grad"):
            chosen.append(node)
            needed.update(operation.operands)
            memory.update(value.memory for value in operation.operands)
    return chosen[::-1]


def _check(node: Node, homes: set[int]) -> None:
    """`homes` are the weights' blocks of memory."""
    operation = node.operation
    is_opaque = node.function.kind in (Kind.OPAQUE, Kind.BACKWARD, Kind.GET_GRAD, Kind.SET_DATA)
    if is_opaque or operation.callee in (None, call_module):
        raise Unfit(f"`{node.name}` is no plain PyTorch operation")
    if node.name in Ops.RECURRENT and node.training and device.started:
        raise Unfit("a second run would advance cuDNN's dropout")
    renorms = isinstance(operation.kwargs, dict) and operation.kwargs.get("max_norm")
    if renorms or any(value.memory in homes and value.nbytes for value in operation.writes):
        raise Unfit(f"`{node.name}` writes to a weight")
    if any(v.is_outside and v.has_history for v in operation.operands):
        raise Unfit("a tensor was made out of sight")


def _is_weight(value: Value) -> bool:
    is_leaf = value.needs_grad and not value.has_history
    return value.is_outside and (is_leaf or isinstance(value.ref(), torch.nn.Parameter))


def _is_drawn(score: Score) -> bool:
    """The target is a random draw of this step, as in a benchmark or a diffusion model."""
    maker = origin(score.node.inputs[1 - score.side])
    return bool(maker and maker.function.random and not maker.inputs)


def _work(operation: Operation, matrices: list[Value]) -> int:
    written = math.prod(operation.shapes[0]) if operation.shapes else 0
    is_lookup = "embedding" in operation.function.name
    each = 0 if is_lookup else sum(math.prod(value.shape[1:]) for value in matrices)
    weights = sum(math.prod(value.shape) for value in matrices)
    return int(_PER_OPERATION + _PER_ELEMENT * (written + weights) + written * each)
