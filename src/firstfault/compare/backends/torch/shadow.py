"""Run the candidate with a float32 shadow beside each tensor.

Each call runs three times: as the candidate makes it, on the shadows (the reference), and as the
candidate on the shadows' values (its own error). A shadow dies with its tensor, so no more
activations are held than in two forward passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from firstfault.compare import metrics
from firstfault.compare.backends.torch import running, tracing
from firstfault.compare.backends.torch.forcing import Forcing, as_reference, widened
from firstfault.compare.backends.torch.isolated import Isolated, Kept
from firstfault.compare.backends.torch.running import HALVES, Call, as_array, tensors_in
from firstfault.compare.backends.torch.tracing import STORED, Flow, Function, Site
from firstfault.compare.job import one_line
from firstfault.observations.divergence import Difference, Measured, Operation
from firstfault.watched.trees import mapped

_SHAPE_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
_SUMS = ("add", "sub")
_LARGE = 2.0**13  # An eighth of what float16 holds.
_TENSOR_CORES = ("conv", "lstm", "gru", "rnn")  # cuDNN uses TF32 for these unless told not to.


@dataclass
class Step:
    site: Site
    measured: Measured
    parents: tuple[int, ...]
    error: float  # Inherited; a view has that of its base.
    is_view: bool = False
    peak: float = 0.0
    has_matrix: bool = False  # It reads a weight matrix.
    loses_count: bool = False  # The reference's result is whole numbers, and this one is not exact.
    overwrote: int | None = None  # The argument that it changed, and the reference did not.
    exception: str | None = None
    gradient: Difference | None = None  # Inherited, of the one that reaches it.
    own_backward: Difference | None = None
    lead: tuple[int, float] | None = None  # Of a large sum: the step that adds most, and its part.


class Shadowing(Forcing):
    def __init__(
        self,
        forced: Collection[Site],
        originals: Mapping[str, Tensor],
        narrow: torch.dtype | None,
        on_step: Callable[[int], None],
        keep: int | None = None,
    ) -> None:
        super().__init__(forced, originals, narrow)
        self.steps: list[Step] = []
        self.outputs: dict[str, metrics.Array] = {}  # The shadows'.
        self.kept: Kept | None = None
        self._on_step, self._keep = on_step, keep
        self._shadows, self._flow = WeakIdKeyDictionary(), Flow()
        self._leaves: list[Tensor] = []
        self._gradients: dict[int, Tensor] = {}
        self._hooks: list[Any] = []
        self._isolated: dict[int, tuple[Isolated, torch.dtype, torch.device]] = {}

    def begin(self, model: nn.Module, call: Call) -> None:
        super().begin(model, call)
        for name, tensor in {**running.stored_in(model), **call.tensors()}.items():
            original = self.originals.get(name, tensor).detach()
            shadow = original if isinstance(tensor, nn.Parameter) else original.clone()
            self._shadows[tensor] = shadow.requires_grad_(tensor.requires_grad)
            self._leaves += [shadow] if tensor.requires_grad else []

    def finish(self, result: Any) -> None:
        shadows = {name: self._shadow(t) for name, t in running.flattened(result).items()}
        self.outputs = {name: as_array(shadow).copy() for name, shadow in shadows.items()}
        if torch.is_grad_enabled():
            self.outputs[running.GRADIENTS] = running.gradients(shadows, self._leaves)
            self._measure_backward()

    def _measure_backward(self) -> None:
        """The shadows' gradients are in, so each call's backward can be run alone on them."""
        while self._isolated:
            index, (call, dtype, device) = self._isolated.popitem()
            exact = self._gradients.get(index)
            if exact is None or not running.is_dense(exact):
                continue
            rounded = exact.to(device, dtype)
            if index == self._keep and self.kept:
                self.kept.gradients = exact, rounded
            elif self._keep is None and rounded.isfinite().all():
                self.steps[index].own_backward = call.backward_error(rounded)

    def close(self) -> None:
        for hook in self._hooks:  # Parameters outlive the run.
            hook.remove()

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        given, written = tensors_in([args, kwargs]), tracing.written_by(function, args, kwargs)
        for tensor in written:
            self._shadow(tensor)
        random_state = torch.get_rng_state()
        try:
            result = super().call(function, args, kwargs)
        except Exception as error:
            self._note_failure(function, args, kwargs, error)
            raise
        made = written or [t for t in tensors_in(result) if not any(t is g for g in given)]
        if not made:
            return result
        for tensor in given:
            self._meet(tensor)
        is_view = not written and all(tracing.shares_memory(tensor, given) for tensor in made)
        is_random = not torch.equal(random_state, torch.get_rng_state())
        if is_random or "empty" in tracing.name_of(function):
            self._follow(made, self._flow.sources(given), function)
            return result

        def pick(value: Any, arguments: Any) -> list[Tensor]:
            if written:
                return tracing.written_by(function, *arguments)
            pairs = zip(tensors_in(result), tensors_in(value), strict=True)
            return [other for tensor, other in pairs if any(tensor is m for m in made)]

        try:
            self._measure(function, args, kwargs, made, pick, is_view)
        except _SHAPE_ERRORS:  # The two have taken different branches, and their shapes differ.
            self._follow(made, self._flow.sources(given), function)
        return result

    def _measure(
        self,
        function: Function,
        args: Any,
        kwargs: dict[str, Any],
        made: list[Tensor],
        pick: Callable[[Any, Any], list[Tensor]],
        is_view: bool,
    ) -> None:
        given, shadows = tensors_in([args, kwargs]), mapped([args, kwargs], self._shadow, Tensor)
        parents = self._flow.sources(given)
        own: list[Tensor] = []
        is_near_kept = self._keep is not None and 0 <= self._keep - len(self.steps) < len(made)
        exact = mapped(shadows, lambda t: t.detach().clone(), Tensor) if is_near_kept else None
        if not is_view:
            rounded = mapped([args, kwargs], self._rounded, Tensor)
            scratch = mapped(rounded, lambda t: t if id(t) in self.stored else t.clone(), Tensor)
            with torch.no_grad():
                own = pick(super().call(function, *scratch), scratch)
        expected = pick(as_reference(function, shadows[0], shadows[1], not self.narrow), shadows)
        if [t.shape for t in expected] != [t.shape for t in made]:
            raise ValueError
        for n, (tensor, shadow) in enumerate(zip(made, expected, strict=True)):
            is_copy = not tracing.shares_memory(tensor, given)
            if is_copy and tracing.shares_memory(shadow, tensors_in(shadows)):
                shadow = shadow.clone()  # A cast, which is no copy in float32.
            operation = self.describe(function, tensor)
            row = Measured(operation, None, None, self._floor(operation))
            error = max((self.steps[parent].error for parent in parents), default=0.0)
            step = Step(self.site(function), row, parents, error, is_view)
            if not is_view:
                self._judge(step, tensor, shadow, own[n])
                step.has_matrix = any(isinstance(t, nn.Parameter) and t.dim() > 1 for t in given)
                step.overwrote = self._overwritten(function, rounded, scratch, shadows)
                learnt = tuple(t.requires_grad for t in given)
                alone = Isolated(function, rounded, lambda *a, n=n: pick(*a)[n], learnt)
                if step.measured.own and step.measured.own.error > 2 * row.floor:
                    self._discount_inputs(step, function, rounded, own[n], alone.pick)
                if operation.name.rstrip("_") in _SUMS and step.peak > _LARGE:
                    step.lead = self._lead(given, tensors_in(rounded), shadow)
                if tensor.requires_grad and any(learnt) and not self.forced:
                    self._isolated[len(self.steps)] = alone, tensor.dtype, tensor.device
                if len(self.steps) == self._keep:
                    self.kept = Kept(alone, exact, shadow.detach().clone())
                    if (at := step.overwrote) is not None:
                        self.kept.overwritten = tensors_in(rounded)[at], tensors_in(scratch)[at]
            self._add(step, tensor, shadow)

    def _judge(self, step: Step, tensor: Tensor, shadow: Tensor, own: Tensor) -> None:
        expected = as_array(shadow)
        inherited = metrics.difference(expected, as_array(tensor))
        alone = inherited if own is tensor else metrics.difference(expected, as_array(own))
        step.measured = replace(step.measured, own=alone, inherited=inherited)
        step.error, step.peak = inherited.error, metrics.peak(expected)
        if tensor.dtype in HALVES and alone.largest >= 1 and step.peak < 2**24:
            step.loses_count = bool((expected == expected.round()).all())

    def _lead(
        self, given: list[Tensor], operands: list[Tensor], total: Tensor
    ) -> tuple[int, float] | None:
        """The operand that is largest where the sum is."""
        sizes = total.detach().abs().nan_to_num(0, 0).flatten()
        at = int(sizes.argmax())
        parts = [abs(t.detach().broadcast_to(total.shape).flatten()[at].item()) for t in operands]
        sources = self._flow.sources([given[parts.index(max(parts))]])
        share = max(parts) / sizes[at].item()
        return (sources[0], share) if sources and math.isfinite(share) else None

    def _discount_inputs(
        self, step: Step, function: Function, rounded: Any, own: Tensor, pick: Callable[..., Tensor]
    ) -> None:
        """What the rounding of its inputs causes is not the operation's own error."""
        narrow = self.narrow

        def exact(tensor: Tensor) -> Tensor:
            is_cast = narrow and tensor.is_floating_point() and torch.is_autocast_enabled("cpu")
            tensor = tensor.to(own.dtype) if is_cast and own.dtype in HALVES else tensor
            return widened(tensor.detach().cpu() if narrow is None else tensor.detach()).clone()

        given = mapped(rounded, exact, Tensor)
        expected = pick(as_reference(function, given[0], given[1], not narrow), given)
        alone = metrics.difference(as_array(expected), as_array(own))
        if step.measured.own and alone.error < step.measured.own.error:
            step.measured = replace(step.measured, own=alone)

    def _overwritten(self, function: Function, before: Any, after: Any, shadows: Any) -> int | None:
        meant = tracing.written_by(function, *after)
        for n, (old, new, shadow) in enumerate(
            zip(*map(tensors_in, (before, after, shadows)), strict=True)
        ):
            is_changed = old is not new and not any(new is t for t in meant) and not _same(old, new)
            if is_changed and _same(shadow.detach().to(old), old):
                return n
        return None

    def _floor(self, operation: Operation) -> float:
        floor = metrics.roundoff(operation.dtype)
        if not operation.ran_on.startswith("cuda"):
            return floor
        is_cudnn = operation.name.startswith(_TENSOR_CORES) and torch.backends.cudnn.allow_tf32
        uses_tf32 = is_cudnn or torch.get_float32_matmul_precision() != "highest"
        return max(floor, metrics.HALF) if uses_tf32 else floor

    def _shadow(self, tensor: Tensor) -> Tensor:
        if not running.is_dense(tensor):
            return tensor
        if tensor not in self._shadows:
            self._shadows[tensor] = self._copy(tensor)
        shadow: Tensor = self._shadows[tensor]
        return shadow

    def _copy(self, tensor: Tensor) -> Tensor:
        return widened(tensor.detach() if self.narrow else tensor.detach().cpu()).clone()

    def _rounded(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or not running.is_dense(tensor):
            return tensor
        return self._shadow(tensor).detach().to(tensor, copy=True)

    def _meet(self, tensor: Tensor) -> None:
        """A stored tensor is a step too: converting it may be what loses the information."""
        if self._flow.knows(tensor) or (name := self.stored.get(id(tensor))) is None:
            return
        operation, shadow = tracing.of_stored(name, tensor), self._shadow(tensor)
        row = Measured(operation, None, None, metrics.roundoff(operation.dtype))
        step = Step(Site(STORED, name), row, (), 0.0)
        if tensor.dtype != shadow.dtype and step.site not in self.forced:
            self._judge(step, tensor, shadow, tensor)
        if len(self.steps) == self._keep:
            cast = Isolated(Tensor.to, [(shadow.detach(), tensor.dtype), {}])
            self.kept = Kept(cast, expected=shadow)
        self._add(step, tensor, shadow)

    def _follow(self, made: list[Tensor], parents: tuple[int, ...], function: Function) -> None:
        """With nothing to compare it with, the shadow starts again from the candidate's value."""
        for tensor in made:
            row = Measured(self.describe(function, tensor), None, None, 0.0)
            self._add(Step(self.site(function), row, parents, 0.0), tensor, self._copy(tensor))

    def _add(self, step: Step, tensor: Tensor, shadow: Tensor) -> None:
        index = len(self.steps)
        self.steps.append(step)
        self._shadows[tensor] = shadow
        self._flow.made(tensor, index, is_view=step.is_view)
        self._on_step(index)
        if torch.is_grad_enabled() and tensor.requires_grad and shadow.requires_grad:

            def compare(gradient: Tensor | None) -> None:
                expected = self._gradients.pop(index, None)
                if expected is not None and gradient is not None and running.is_dense(gradient):
                    step.gradient = metrics.difference(as_array(expected), as_array(gradient))

            self._hooks.append(shadow.register_hook(lambda g: self._gradients.update({index: g})))
            self._hooks.append(tensor.register_hook(compare))

    def _note_failure(self, function: Function, args: Any, kwargs: Any, error: Exception) -> None:
        given = tensors_in([args, kwargs])
        for tensor in given:
            self._meet(tensor)
        operation = self.describe(function, given[0] if given else torch.empty(0))
        row, site = Measured(operation, None, None, 0.0), self.site(function)
        if len(self.steps) == self._keep:
            self.kept = Kept(Isolated(function, [args, kwargs]))
        step = Step(site, row, self._flow.sources(given), math.inf, exception=one_line(error))
        self.steps.append(step)


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or (
        one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
    )
