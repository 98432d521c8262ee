"""Ask float64 which side is right, before the candidate is blamed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firstfault.compare import metrics
from firstfault.compare.alignment.program import Node
from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.program import TorchProgram
from firstfault.compare.backends.torch.tracing import Function, Side, Tracer
from firstfault.compare.metrics import Array, Outputs
from firstfault.observations.divergence import Amplifier, Ruling
from firstfault.watched.trees import mapped

_MARGIN = 5  # Two draws of the same rounding noise are seldom further apart in size.
_AGREEMENT = 30  # Between the two measures of that noise. Beyond it, one took another path.
_NEARER = 3
_AMPLIFIES = 100  # Times the error of its operands. Sound layers stay under 10.
_WHOLE = 1 / 16  # Where a rounding is smaller than this, whole numbers are exact counts or masks.
_SAMPLE = 4096
_NARROW = (torch.float32, *running.HALVES)


class _InFloat64(Tracer):
    """Also where the model's code names a narrower type."""

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in (Tensor.float, Tensor.half, Tensor.bfloat16):
            function = Tensor.double
        elif function is not Tensor.view:
            args, kwargs = mapped(
                [args, kwargs], lambda t: torch.float64 if t in _NARROW else t, torch.dtype
            )
        result = function(*args, **kwargs)
        is_narrow = isinstance(result, Tensor) and result.dtype in _NARROW
        return result.double() if is_narrow else result


class Arbiter:
    def __init__(self, reference: Side, expected: Outputs, floor: float) -> None:
        self._reference, self._expected, self._floor = reference, expected, floor

    @cached_property
    def _exact(self) -> Outputs | None:
        side = self._reference
        try:
            model, call = running.converted(side.model, side.call, torch.float64)
            return replace(side, model=model, call=call, autocast=None).run(_InFloat64())
        except Exception:  # Not every model runs in float64.
            return None

    def noise(self) -> float:
        """How far the reference's rounding takes it from the same model in float64."""
        return metrics.rounding_noise(self._exact, self._expected) if self._exact else 0.0

    def ruling(
        self, got: Outputs, limit: float, cut: Callable[[Outputs], Outputs] = lambda whole: whole
    ) -> Ruling | None:
        """On the output that is least excused. `cut` gives the slices that `got` is to equal."""
        if self._exact is None:
            return None
        exact, expected, rulings = cut(self._exact), cut(self._expected), []
        for name, other in metrics.paired(expected, got).items():
            gap = metrics.difference(expected[name], got[other])
            if gap.error <= limit or name not in exact:
                continue
            theirs, ours = (
                metrics.difference(exact[name], a) for a in (expected[name], got[other])
            )
            ruling = Ruling(output=name, reference=theirs, candidate=ours)
            if ours.error < min(theirs.error, 1.0) / _NEARER:
                ruling = replace(ruling, is_excused=True, amplifier=self._shaken[1])
            elif (
                ours.is_finite and min(gap.error, ours.error) <= _MARGIN * _AGREEMENT * theirs.error
            ):
                shaken, amplifier = self._shaken
                if name in shaken:
                    moved = metrics.difference(expected[name], cut(shaken)[name]).error
                else:  # The gradients, which pass through the same operation.
                    moved = theirs.error if amplifier else 0.0
                low, high = sorted([moved, theirs.error])
                is_noise = min(gap.error, ours.error) <= _MARGIN * min(high, _AGREEMENT * low)
                ruling = replace(ruling, is_excused=is_noise, amplifier=amplifier)
            rulings.append(ruling)
        return min(rulings, key=lambda ruling: ruling.is_excused, default=None)

    @cached_property
    def _shaken(self) -> tuple[Outputs, Amplifier | None]:
        """A run with each result moved by one rounding, and the operation that makes most of it."""
        random = np.random.default_rng(0)
        program = TorchProgram(replace(self._reference, backward=False))
        samples: list[Array] = []
        errors: list[float] = []
        found: list[Amplifier] = []

        def shake(node: Node, array: Array) -> Array | None:
            is_known = node.index < len(samples) and samples[node.index].size == _sample(array).size
            errors.append(metrics.error(samples[node.index], _sample(array)) if is_known else 0.0)
            if not metrics.is_float(array) or node.is_view:
                return None
            before = max([self._floor, *(errors[parent] for parent in node.parents)])
            if errors[-1] > _AMPLIFIES * before:
                found.append(Amplifier(node.operation, before, errors[-1]))
            is_count = (array == array.round()).all() and metrics.peak(array) * self._floor < _WHOLE
            if is_count or (node.operation.is_stored and not node.is_input):
                return None
            # To the next value up or down: less would be rounded away again.
            return np.asarray(array * (1 + self._floor * random.choice([-1.5, 1.5], array.shape)))

        try:
            program.run(lambda node, array: samples.append(_sample(array)))
            with np.errstate(all="ignore"):
                outputs = program.run(shake).outputs
        except Exception:  # It insists on a symmetry that the shaking broke.
            return self._expected, None
        return outputs, max(found, key=lambda a: min(a.after, 1.0) / a.before, default=None)


def _sample(array: Array) -> Array:
    return array.reshape(-1)[:: 1 + array.size // _SAMPLE].copy()
