"""Replay taped calls with one thing changed, and see what follows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.audit.flow import Flow, ModelInput, Node
from firstfault.frameworks.torch.encoding import modules_in
from firstfault.frameworks.torch.forks import can_isolate, isolated
from firstfault.frameworks.torch.functions import Function
from firstfault.frameworks.torch.tape import Call, dependencies
from firstfault.watched import isolation

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

Result = TypeVar("Result")
TIME_LIMIT_S = 30.0
_NOISE_IN_EPSILONS = {torch.float32: 100, torch.float64: 1e6}


class Inconclusive(Exception):
    """The replay did not get as far as the operation in question."""


@dataclass
class Reading:
    """One operation, as a replay ran it."""

    node: Node
    operands: list[Tensor]
    result: Tensor | None

    @property
    def figure(self) -> float:
        """For a score: the loss, the mean squared difference, or the share that is equal."""
        assert self.result is not None
        result = self.result.float()
        return abs(float((result.square() if self.node.name == "sub" else result).mean()))


class Bench:
    def __init__(self, watcher: Watcher, flow: Flow, goal: Node, also: Iterable[Node] = ()) -> None:
        self._watcher = watcher
        self._goal = goal
        self._wanted = {_identity(flow, node): node for node in (goal, *also)}

    def run(
        self,
        changes: Mapping[ModelInput, Tensor] | None = None,
        in_eval_mode: Callable[[nn.Module], bool] = lambda m: isinstance(m, private.BatchNorm),
    ) -> dict[Node, Reading]:
        """With batch statistics, every input would affect every result."""
        from firstfault.frameworks.torch.replay import Replay, Variation
        from firstfault.frameworks.torch.sandbox import Sandbox

        flow, readings = Flow(), {}

        def observe(call: Call, function: Function, args: Any, kwargs: Any, result: Any) -> None:
            flow.call = call
            node = flow.record(function, None, args, kwargs, result)
            if any(node.name == wanted.name for wanted in self._wanted.values()) and (
                original := self._wanted.get(_identity(flow, node))
            ):
                operands = [t.detach().clone() for t in values.tensors_in([args, kwargs])[:2]]
                made = next((t.detach().clone() for t in values.tensors_in(result)), None)
                readings[original] = Reading(node, operands, made)

        variation = Variation(
            inputs={(id(given.call), given.place): new for given, new in (changes or {}).items()},
            in_eval_mode=in_eval_mode,
            observe=observe,
        )
        assert self._goal.call
        with Sandbox() as sandbox:
            replay = Replay(self._watcher.local.recorder, None, sandbox, variation=variation)
            replay.run([self._goal.call])
        replay.release_frames()
        if self._goal not in readings:
            problem = type(replay.error).__name__ if replay.error else replay.tracer.own_error
            raise Inconclusive(
                f"the replay raised {problem}" if problem else "the step is not all on the tape"
            )
        return readings

    def conduct(self, subject: str, work: Callable[[], Result]) -> Result | None:
        """Run `work` where it leaves no trace. It returns plain data."""

        def attempt() -> tuple[Result | None, str | None]:
            try:
                return work(), None
            except Inconclusive as error:
                return None, str(error)

        watcher = self._watcher
        result, obstacle = None, None
        if not can_isolate(watcher) and self._has_cudnn_dropout():
            obstacle = "a replay would reseed cuDNN's dropout"
        else:
            try:
                result, obstacle = isolated(watcher, attempt, TIME_LIMIT_S)
            except isolation.IsolationError as error:
                obstacle = str(error)
        if obstacle:
            watcher.process.gap(f"{subject}, as {obstacle}")
        return result

    def _has_cudnn_dropout(self) -> bool:
        assert self._goal.call
        calls = dependencies(self._watcher.local.recorder.tape.calls, [self._goal.call], [])
        layers = (m for call in calls for root in modules_in(call.args) for m in root.modules())
        return private.cuda_in_use() and any(
            isinstance(m, nn.RNNBase) and m.dropout for m in layers
        )


def differs(before: Tensor, after: Tensor) -> Tensor:
    """Which elements changed by more than another order of summation could explain."""
    if not before.is_floating_point():
        return before != after
    noise = torch.finfo(before.dtype).eps * _NOISE_IN_EPSILONS.get(before.dtype, 4)
    before, after = (t.double().nan_to_num(0.0, 0.0, 0.0) for t in (before, after))
    return (before - after).abs() > noise * before.abs().mean()


def _identity(flow: Flow, node: Node) -> tuple[object, ...]:
    signature = node.signature
    earlier = (n for n in flow.nodes[: node.number] if n.call is node.call and n.name == node.name)
    return *signature, sum(other.signature == signature for other in earlier)
