"""An optimizer's state that does not fit its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.diagnose.loading.call import LOAD, LoadCall
from firstfault.frameworks.torch.diagnose.loading.states import states_in
from firstfault.observations.loading import (
    NoStateDict,
    OtherGroups,
)
from firstfault.rules import loading as rules
from firstfault.watched import trees
from firstfault.watched.origins import Spot, argument_of

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")  # Each has its parameter's shape.


def of_optimizer(at: LoadCall, optimizer: torch.optim.Optimizer, state: Any) -> Finding | None:
    """`state` is None if it was `step` that raised."""
    held = structure.parameters_of(optimizer)
    own = tuple(len(group["params"]) for group in optimizer.param_groups)
    frozen = sum(not parameter.requires_grad for parameter in held)
    if state is None:
        moments = ((optimizer.state.get(p, {}).get(name), p) for p in held for name in _MOMENTS)
        unfit = (
            (m.shape, p.shape) for m, p in moments if isinstance(m, Tensor) and m.shape != p.shape
        )
        owners = ((call, getattr(call.node.func, "value", None)) for call in at.origins.calls(LOAD))
        loads = (c for c, n in owners if n and at.origins.value(Spot(c.file, n)) is optimizer)
        if not ((shapes := next(unfit, None)) and (call := next(loads, None))):
            return None
        at.call, at.location = call, call.location()
        at.given = argument_of(call, ["state_dict"], "state_dict")
        seen = OtherGroups(load=at.load(optimizer), saved=own, own=own, frozen=frozen)
        return rules.judge_groups(replace(seen, shapes=(tuple(shapes[0]), tuple(shapes[1]))))
    load = at.changed(at.load(optimizer), "add_param_group")
    if (saved := _groups_in(state)) is not None:
        seen = OtherGroups(load=load, saved=saved, own=own, frozen=frozen)
        return rules.judge_groups(seen) if saved != own else None
    other = NoStateDict(
        load=load,
        kind=type(state).__name__,
        keys=tuple(map(str, trees.contents(state))) if isinstance(state, Mapping) else (),
    )
    for template, key, inner in states_in(state):
        if _groups_in(inner) == own:
            return rules.judge_no_state(replace(other, inner=key, cure=at.cure(template, True)))
    return rules.judge_no_state(other)


def _groups_in(state: Any) -> tuple[int, ...] | None:
    groups = state.get("param_groups") if isinstance(state, dict) else None
    return tuple(len(group["params"]) for group in groups) if isinstance(groups, list) else None
