"""The climb that ended in an overflow, and the layer and weight that drove it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from paddle import Tensor

from firstfault.findings import Location
from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.replay.graph import Graph, Step, Value
from firstfault.frameworks.paddle.replay.origins import Origin
from firstfault.observations.nonfinite import Growth
from firstfault.training.growth import Rung, find_climb

FUSED_LOOP = "rnn"

Link = tuple[Step, float]


class Amplifier(NamedTuple):
    """The operation through which a value grew most."""

    step: Step
    is_cell: bool  # Its layer is called once in each round; otherwise the loop is inside that.


def growth_before(
    origin: Origin, graph: Graph, names: Names, set_at: Callable[[Tensor], Location | None]
) -> tuple[Growth | None, Amplifier | None]:
    first_op, last = origin.first_op, origin.step
    if first_op is None or last is None:
        return None, None
    if first_op.backward and last.call.kernel.name == FUSED_LOOP:
        links = _through_time(last, graph)
    else:
        links = _behind_gradient(last) if first_op.backward else _behind_value(last)
    links = [link for link in links if link[1] > 0]
    rungs = [_rung(step, peak, graph, names) for step, peak in links]
    climb = find_climb(first_op, rungs, names.layer, lambda layer: graph.calls_of[id(layer)])
    if climb is None:
        return None, None
    growth = climb.growth
    step = links[climb.strongest][0]
    if step.call.kernel.name == FUSED_LOOP and not climb.is_cell:
        calls = step.inputs[0].tensor.shape[0]
        stages = tuple((str(int(name) + calls - len(links)), peak) for name, peak in growth.stages)
        growth = replace(growth, calls=calls, stages=stages)
    if weight := _weight(step):
        spread = float(values.array(weight.tensor).std())
        growth = replace(growth, weight_std=spread, weight_set_at=set_at(weight.original))
    return growth, Amplifier(step, climb.is_cell)


def _behind_value(step: Step) -> list[Link]:
    links: list[Link] = []
    while made := [value for value in step.inputs if value.step]:
        loudest = max(made, key=lambda value: value.peak)
        assert loudest.step
        step = loudest.step
        links.append((step, loudest.peak))
    return links[::-1]


def _behind_gradient(step: Step) -> list[Link]:
    links: list[Link] = []
    while value := max(step.outputs, key=lambda output: output.gradient_peak, default=None):
        users = [user for user in value.users if user.outputs]
        if not users:
            break
        step = max(users, key=Step.arriving)
        links.append((step, value.gradient_peak))
    return links[::-1]


def _through_time(step: Step, graph: Graph) -> list[Link]:
    """A fused loop hides its rounds, but the gradient of its input shows each one."""
    numbers = values.array(graph.contribution(step, step.inputs[0]))
    links: list[Link] = []
    for moment in () if numbers is None else numbers[::-1]:
        if not (peak := float(abs(moment).max())) < float("inf"):
            break
        links.append((step, peak))
    return links


def _weight(step: Step) -> Value | None:
    matrices = [v for v in step.inputs if v.is_parameter and len(v.tensor.shape) > 1]
    if step.call.kernel.name == FUSED_LOOP:
        matrices = matrices[1::2]  # Those that the state passes through.
    return max(matrices, key=lambda value: value.peak, default=None)


def _rung(step: Step, peak: float, graph: Graph, names: Names) -> Rung:
    call, weight = step.call, _weight(step)
    layer = call.layer and call.layer.layer
    named = names.tensor(weight.original) if weight else None
    holder = named.module if named else layer if weight else None
    return Rung(
        peak=peak,
        kernel=call.kernel.name,
        site=call.site,
        module=layer,
        call=graph.number_of(call.layer),
        weight=names.label(weight.original) if weight else None,
        layer=None if holder is None else names.layer(holder),
    )
