"""The part of the tape that shows a fault, and what a replay of it comes to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from paddle import Tensor

from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call, Slot
from firstfault.frameworks.paddle.replay.graph import Graph, Value
from firstfault.frameworks.paddle.replay.origins import Origin, Origins, first
from firstfault.frameworks.paddle.replay.playback import UNCHANGED, Change, Replay
from firstfault.observations.candidates import Result

_MOST_FOLLOWED = 8  # Bad gradients. A cap on time: they nearly always share one origin.


@dataclass(frozen=True)
class ReplayPlan:
    recorder: Recorder
    calls: Sequence[Call]
    results: Sequence[Slot]  # Losses, or the values that went bad.
    parameters: Sequence[Tensor] = ()  # Whose gradients count.

    @classmethod
    def of_gradients(
        cls,
        recorder: Recorder,
        passes: Sequence[Call],
        parameters: Sequence[Tensor],
        *,
        follow_bad: bool = False,
    ) -> ReplayPlan:
        tape = recorder.tape
        start = passes[0].serial if passes else math.inf
        own = [s for s in tape.segments if any(call in s.passes for call in passes)]
        edits = [c for s in own for c in s.calls if c.edits_gradient and c.serial > start]
        losses = [slot for call in passes for slot in call.args[0]]
        return cls(
            recorder, tape.select([*passes, *edits], follow_bad=follow_bad), losses, parameters
        )

    def play(self, change: Change = UNCHANGED, graph: Graph | None = None) -> Replay:
        replay = Replay(self.recorder, self.calls, self.recorder.step.statistics, change, graph)
        if graph is None:
            return replay.run()
        graph.replay = replay
        return replay.run(lambda: bool(self._with_bad_gradients(replay, graph)))

    def trace(self, names: Names, change: Change = UNCHANGED) -> tuple[Graph, Origin | None]:
        graph = Graph()
        replay = self.play(change, graph)
        if replay.error:
            return graph, None
        origins = Origins(graph, names)
        damaged = self._with_bad_gradients(replay, graph)
        made = [graph.value_of(replay.made[slot]) for slot in self.results if slot in replay.made]
        origin = first([origins.of_value(value) for value in made])
        if damaged and origin is None:
            origin = first([origins.of_gradient(value) for value in damaged[-_MOST_FOLLOWED:]])
        if self.parameters and origin is None:  # Spoiled after backward, as by hand-made clipping.
            edits = [step for step in graph.steps if step.call.edits_gradient]
            written = [v for step in edits for v in (*step.outputs, *step.inputs[1:])]
            origin = first([origins.of_value(value) for value in written])
        if damaged and origin is None:  # A PyLayer may use parameters that it is not given.
            opaque = [step for step in graph.steps if step.call.kernel.kind is Kind.CUSTOM]
            reached = [v for s in opaque for v in (*s.inputs, *s.outputs) if v.gradient_kinds]
            origin = first([origins.of_gradient(value) for value in reached])
        return graph, origin

    def losses(self, replay: Replay) -> list[Tensor]:
        return [replay.made[slot].detach() for slot in self.results if slot in replay.made]

    def gradients(self, replay: Replay) -> list[Tensor]:
        return [found for p in self.parameters if (found := replay.gradient_of(p)) is not None]

    def result(self, replay: Replay) -> Result:
        if replay.error:
            return Result(error=replay.error)
        losses = self.losses(replay)
        for tensor in losses:  # In an array, minus infinity is a masked score.
            if set(values.kinds_in(tensor)) - ({values.MINUS_INF} if tensor.size > 1 else set()):
                return Result(spoiled="loss" if self.parameters else "result")
        if not self.parameters:
            return Result()
        norm = values.norm(self.gradients(replay))
        numbers = [float(loss.item()) for loss in losses if loss.size == 1]
        if not norm < math.inf:
            return Result(spoiled="gradient")
        return Result(loss=sum(numbers) if numbers else None, gradient_norm=norm)

    def _with_bad_gradients(self, replay: Replay, graph: Graph) -> list[Value]:
        copies = [copy for p in self.parameters if (copy := replay.copy_of(p)) is not None]
        return [value for value in map(graph.value_of, copies) if value.gradient_kinds]
