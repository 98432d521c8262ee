"""Changes that a user can make to a call with padding or a cache, each tried on the candidate."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from firstfault.compare import metrics
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.tracing import Function, Side, Tracer
from firstfault.observations.divergence import Comparison, Difference, Proof, Remedy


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


def with_repair(
    comparison: Comparison, candidate: Side, error_of: Callable[[metrics.Outputs], Difference]
) -> Comparison:
    """Putting in the reference's tensor proves the place. One of these proves the fix."""
    fault = next(iter(comparison.faults), None)
    if fault is None or fault.sliced is None or fault.blamed is None:
        return comparison
    for repair in (_PositionIds(), _CausalFromTheEnd()):
        try:
            after = error_of(candidate.run(repair))
        except Exception:  # The model does not take it.
            continue
        if repair.calls and after.error <= comparison.limit:
            proof = Proof(
                remedy=repair.REMEDY.value,
                suspects=(fault.blamed.operation,),
                after=after,
                calls_changed=repair.calls,
                cured=True,
            )
            return replace(comparison, faults=(replace(fault, proof=proof),))
    return comparison
