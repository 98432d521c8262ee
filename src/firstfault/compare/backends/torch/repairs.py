"""Changes that a user can make to a call, each tried in a run of the whole model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from firstfault.compare import metrics
from firstfault.compare.backends.torch.running import Call, tensors_in
from firstfault.compare.backends.torch.tracing import Function, Side, Tracer, name_of
from firstfault.observations.divergence import (
    Argument,
    Comparison,
    Difference,
    Fault,
    Operation,
    Proof,
    Remedy,
)

_MOST_LEFT = 0.1  # Of the error. A norm by hand often has its epsilon in another place, too.


class _Repair(Tracer):
    REMEDY: Remedy
    calls = 0


class _PositionIds(_Repair):
    """A module that takes position ids, and is given only a mask, gets them from the mask."""

    REMEDY = Remedy.POSITION_IDS

    def begin(self, model: nn.Module, call: Call) -> None:
        for module in model.modules():
            if "position_ids" in inspect.signature(module.forward).parameters:
                module.register_forward_pre_hook(self._add, with_kwargs=True)

    def _add(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        names = inspect.signature(module.forward).parameters
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        mask, ids = named.get("attention_mask"), named.get("input_ids")
        ids = named.get("inputs_embeds") if ids is None else ids
        if ids is None or not isinstance(mask, Tensor) or mask.ndim != 2:
            return None
        if named.get("position_ids") is not None:
            return None
        self.calls += 1
        positions = (mask.long().cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return (), {**named, "position_ids": positions}


class _CausalFromTheEnd(_Repair):
    """`is_causal` lets the first query see only the first key, however many keys are cached."""

    REMEDY = Remedy.CAUSAL_FROM_THE_END

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        is_causal = function is F.scaled_dot_product_attention and kwargs.get("is_causal")
        if is_causal and args[2:] and (cached := args[1].shape[-2] - args[0].shape[-2]):
            self.calls += 1
            mask = args[0].new_ones(args[0].shape[-2], args[1].shape[-2], dtype=torch.bool)
            args, kwargs = (*args[:3], mask.tril(cached), *args[4:]), {**kwargs, "is_causal": False}
            kwargs.pop("attn_mask", None)
        return function(*args, **kwargs)


class _Passing(_Repair):
    """One expression gets a keyword argument, in every layer."""

    REMEDY = Remedy.ARGUMENT

    def __init__(self, operation: Operation, name: str, value: float) -> None:
        super().__init__()
        self.operation, self.name, self.value = operation, name, value

    def outcome(self, after: Difference) -> Argument:
        return Argument(name=self.name, value=self.value, operation=self.operation, after=after)

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if name_of(function) == self.operation.name:
            here = self.describe(function, tensors_in([args, kwargs])[0])
            if here.expression == self.operation.expression:
                self.calls += 1
                kwargs = {**kwargs, self.name: self.value}
                kwargs.pop("unbiased", None)  # The older spelling of `correction`.
        return function(*args, **kwargs)


def with_repair(
    comparison: Comparison,
    reference: Side,
    candidate: Side,
    outputs: tuple[metrics.Outputs, metrics.Outputs],
    between: Callable[[metrics.Outputs, metrics.Outputs], Difference],
) -> Comparison:
    """Putting in the reference's tensor proves the place. One of these proves the fix."""
    fault = next(iter(comparison.faults), None)
    if fault is None or fault.blamed is None:
        return comparison
    for repair in _repairs(fault):
        try:
            after = between(outputs[0], candidate.run(repair))
        except Exception:  # The model does not take it.
            continue
        if repair.calls and after.error <= comparison.limit:
            argument = repair.outcome(after) if isinstance(repair, _Passing) else None
            proof = Proof(
                remedy=repair.REMEDY.value,
                suspects=(argument.operation if argument else fault.blamed.operation,),
                after=after,
                calls_changed=repair.calls,
                cured=True,
            )
            return replace(comparison, faults=(replace(fault, proof=proof, argument=argument),))
    # A fused norm takes no `correction`, so the reference is changed to meet it.
    for biased in _biased(fault.reference_steps):
        try:
            after = between(reference.run(biased), outputs[1])
        except Exception:
            continue
        if biased.calls and after.error <= _MOST_LEFT * comparison.output.difference.error:
            fault = replace(fault, argument=replace(biased.outcome(after), is_in_reference=True))
            return replace(comparison, faults=(fault, *comparison.faults[1:]))
    return comparison


def _repairs(fault: Fault) -> Iterator[_Repair]:
    assert fault.blamed
    if fault.sliced:
        yield from (_PositionIds(), _CausalFromTheEnd())
    if fault.blamed.operation.name == "scaled_dot_product_attention":
        yield _Passing(fault.blamed.operation, "scale", _factor(fault.reference_steps))
    yield from _biased(fault.candidate_steps)


def _biased(steps: Sequence[Operation]) -> list[_Passing]:
    return [_Passing(step, "correction", 0) for step in steps if step.name in ("std", "var")]


def _factor(steps: Sequence[Operation]) -> float:
    """What these steps multiply by, in plain numbers, before their softmax."""
    factor = 1.0
    for step in takewhile(lambda step: step.name != "softmax", steps):
        with suppress(KeyError, ValueError, ZeroDivisionError):
            factor *= float(step.constants) ** {"mul": 1, "div": -1}[step.name.rstrip("_")]
    return float(f"{factor:.6g}")
