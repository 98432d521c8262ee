"""One call on the reference's operands, to be repeated after the run: forward, or backward."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from firstfault.compare import metrics
from firstfault.compare.backends.torch.excerpt import Recorder
from firstfault.compare.backends.torch.forcing import as_reference, widened
from firstfault.compare.backends.torch.running import as_array, tensors_in
from firstfault.compare.backends.torch.tracing import Function
from firstfault.compare.saving import save_capsule
from firstfault.observations.divergence import Difference
from firstfault.watched.trees import mapped


def _autocast_type() -> torch.dtype | None:
    active = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return next(map(torch.get_autocast_dtype, active), None)


@dataclass(frozen=True)
class Isolated:
    function: Function
    given: Any  # Its arguments and keywords, in the candidate's types.
    pick: Callable[[Any, Any], Tensor] = lambda result, given: result
    learnt: tuple[bool, ...] = ()  # Which of its tensors get a gradient.
    autocast: torch.dtype | None = field(default_factory=_autocast_type)

    def forward(self, recorder: Recorder) -> Tensor:
        given = mapped(self.given, lambda tensor: tensor.detach().clone(), Tensor)
        with torch.no_grad(), recorder:
            return self.pick(self._as_candidate(*given), given)

    def backward_error(self, gradient: Tensor) -> Difference | None:
        """Of the gradients that it passes back, the worst. Both sides get the same values."""
        exact = mapped(self.given, lambda tensor: widened(tensor.detach().cpu()), Tensor)
        try:
            pairs = self.gradients(gradient, exact, gradient)
        except RuntimeError:  # Its result has no gradient, or the type has no backward kernel.
            return None
        found = (metrics.difference(as_array(a), as_array(b)) for a, b in pairs)
        return max(found, key=lambda difference: difference.error, default=None)

    def gradients(
        self,
        gradient: Tensor,
        exact: Any,
        exact_gradient: Tensor,
        recorder: Recorder | None = None,
    ) -> list[tuple[Tensor, Tensor]]:
        """For each operand that has one: the reference's gradient, and the candidate's."""

        def reference(args: Any, kwargs: Any) -> Any:
            return as_reference(self.function, args, kwargs, to_cpu=True)

        expected = self._passed_back(reference, exact, exact_gradient, nullcontext())
        got = self._passed_back(self._as_candidate, self.given, gradient, recorder or nullcontext())
        return [(a.to_dense(), b.to_dense()) for a, b in zip(expected, got, strict=True)]

    def _as_candidate(self, args: Any, kwargs: Any) -> Any:
        device = "cuda" if any(t.is_cuda for t in tensors_in([args, kwargs])) else "cpu"
        with torch.autocast(device, self.autocast) if self.autocast else nullcontext():
            return self.function(*args, **kwargs)

    def _passed_back(
        self,
        call: Callable[[Any, Any], Any],
        given: Any,
        gradient: Tensor,
        watching: AbstractContextManager[Any],
    ) -> tuple[Tensor, ...]:
        given = mapped(given, Tensor.detach, Tensor)
        pairs = zip(tensors_in(given), self.learnt, strict=True)
        leaves = [tensor.requires_grad_() for tensor, is_learnt in pairs if is_learnt]
        with torch.enable_grad():
            given = mapped(given, Tensor.clone, Tensor)  # It may work in place.
            with watching:
                result = self.pick(call(*given), given)
                return torch.autograd.grad(
                    result, leaves, gradient.to(result), allow_unused=True, materialize_grads=True
                )


@dataclass
class Kept:
    """The blamed call, with what the reference had and gave."""

    call: Isolated
    exact: Any = None  # The reference's arguments and keywords.
    expected: Tensor | None = None  # None where the candidate raises.
    gradients: tuple[Tensor, Tensor] | None = None  # What reaches it: exact, and rounded.
    overwritten: tuple[Tensor, Tensor] | None = None  # An operand, before and after.

    def saved(self, out: Path, *, backward: bool) -> str | None:
        recorder, operands = Recorder(), list(map(as_array, tensors_in(self.call.given)))
        if self.overwritten:
            before, after = map(as_array, self.overwritten)
            return save_capsule(out, (before, after), None, operands)
        try:
            if backward and self.gradients:
                exact, rounded = self.gradients
                expected, got = max(
                    self.call.gradients(rounded, self.exact, exact, recorder),
                    key=lambda pair: metrics.difference(*map(as_array, pair)).error,
                )
            else:
                got = self.call.forward(recorder)
                expected = got if self.expected is None else self.expected
        except Exception:
            is_meant = self.expected is None
            return save_capsule(out, None, recorder.excerpt(None)) if is_meant else None
        results = as_array(expected), as_array(got)
        return save_capsule(out, results, recorder.excerpt(got), operands)
