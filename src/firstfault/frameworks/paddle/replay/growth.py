"""The climb that ended in an overflow, and the layer and weight that drove it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from paddle import Tensor

from firstfault.findings import Location
from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.replay.graph import Graph, Step, Value
from firstfault.frameworks.paddle.replay.origins import Origin
from firstfault.observations.nonfinite import Growth
from firstfault.training.growth import Rung, find_climb
from firstfault.watched import sites

FUSED_LOOP = "rnn"

Link = tuple[Step, float]


class Amplifier(NamedTuple):
    step: Step
    is_cell: bool  # Its layer is called once in each round; otherwise the loop is inside that.


def growth_before(
    origin: Origin, graph: Graph, names: Names, set_at: Callable[[Tensor], Location | None]
) -> tuple[Growth, Amplifier] | None:
    first_op, last = origin.first_op, origin.step
    assert first_op and last
    if first_op.backward and last.call.kernel.name == FUSED_LOOP:
        links = _through_time(last, graph)
    else:
        links = _behind_gradient(last) if first_op.backward else _behind_value(last)
    links = [link for link in links if link[1] > 0]
    climb = find_climb(first_op, [_rung(step, peak, graph, names) for step, peak in links])
    if climb is None:
        return None
    step = links[climb.strongest][0]
    layer, weight = step.call.layer and step.call.layer.layer, _weight(step)
    calls, stages = climb.visits, climb.stages
    if climb.is_cell:
        calls = graph.calls_of[id(layer)]
    elif step.call.kernel.name == FUSED_LOOP:
        calls = step.inputs[0].tensor.shape[0]
        stages = tuple((str(int(name) + calls - len(links)), peak) for name, peak in stages)
    growth = Growth(
        stages=stages,
        repeated=climb.repeated,
        calls=calls,
        amplifier=None if layer is None else names.layer(layer),
        amplifier_type=None if layer is None else type(layer).__name__,
        location=sites.location_of(step.call.site),
        weight=names.label(weight.original) if weight else None,
        weight_std=float(values.array(weight.tensor).std()) if weight else None,
        weight_set_at=set_at(weight.original) if weight else None,
    )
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
    while value := max(step.outputs, key=_gradient_peak, default=None):
        users = [user for user in value.users if user.outputs]
        if not users:
            break
        step = max(users, key=lambda user: max(map(_gradient_peak, user.outputs)))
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


def _gradient_peak(value: Value) -> float:
    return value.gradient_peak


def _weight(step: Step) -> Value | None:
    matrices = [v for v in step.inputs if v.is_parameter and len(v.tensor.shape) > 1]
    if step.call.kernel.name == FUSED_LOOP:
        matrices = matrices[1::2]  # Those that the state passes through.
    return max(matrices, key=lambda value: value.peak, default=None)


def _rung(step: Step, peak: float, graph: Graph, names: Names) -> Rung:
    call, weight = step.call, _weight(step)
    layer, line = call.layer and call.layer.layer, call.site and call.site.line
    label = None
    if layer is None:
        label = f"line {line}"
    elif weight:
        named = names.tensor(weight.original)
        label = names.layer(named.module if named else layer)
    identity = (id(layer), line, call.kernel.name, weight)
    return Rung(peak, identity, graph.number_of(call.layer), label)
