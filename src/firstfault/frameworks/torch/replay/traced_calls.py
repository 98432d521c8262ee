"""The trace of one taped call, which stands in for that call's Python in a replay."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.replay.running import (
    Run,
    Unfit,
    check_answer,
    check_shapes,
    may_steer,
)
from firstfault.frameworks.torch.replay.tracer import Collective, Tracer
from firstfault.frameworks.torch.trace.operations import Entered, Left, Operation, Value
from firstfault.frameworks.torch.trace.script import Line, Script
from firstfault.watched.trees import mapped

_SAMPLED = 256
_HALVES = (torch.float16, torch.bfloat16)


class ModuleChange(Protocol):
    """A remedy that hooks a module, whose hooks no trace calls."""

    def entering(self, module: nn.Module, undo: ExitStack) -> bool:
        """Returns whether the module now computes in float32."""

    def leaving(self, module: nn.Module, results: list[Tensor]) -> list[Tensor]: ...


@dataclass(eq=False)
class TracedCall:
    lines: Sequence[Line]
    entries: Sequence[Value]  # What stood for the call's tensors, and then for its module's state.
    results: Sequence[Value]
    step: int
    is_packed: bool  # A checkpoint ran its kernels in another order.
    # Tensors that its module kept, by the id of the tape's reference.
    kept: dict[int, Value] = field(default_factory=dict)
    samples: list[Tensor | None] = field(default_factory=list)  # Of the results.

    @classmethod
    def since(
        cls, first: int, script: Script, entries: Sequence[Value], result: Any, step: int
    ) -> TracedCall | None:
        """None if it cannot run without the program's Python."""
        lines, results = script.lines[first:], [*map(script.value_of, values.tensors_in(result))]
        is_open = any(type(line) is Operation and line.callee is None for line in lines)
        if is_open or script.calls_back_at >= first:
            return None
        return cls(lines, entries, results, step, script.packs_at >= first)

    def play(
        self,
        run: Run,
        given: Sequence[Tensor],
        tracer: Tracer,
        change: ModuleChange,
        *,
        is_own: bool,
        is_strict: bool,
    ) -> list[Tensor]:
        """`is_own` if it was taken of this very call. `is_strict` where Python can stand in."""
        for value, tensor in zip(self.entries, given, strict=True):
            run[value] = tensor
        needed = {*self.results, *self.kept.values(), *self.entries}
        opened: list[tuple[nn.Module, ExitStack, bool]] = []
        try:
            for line in self.lines:
                with private.without_torch_function(), private.without_dispatch_modes():
                    _admit(run, line, may_copy=is_own and not is_strict)
                if type(line) is Entered:
                    opened.append(_enter(run, line, tracer, change, is_strict))
                elif type(line) is Left:
                    module, undo, is_widened = opened.pop()
                    with undo:
                        results = change.leaving(module, [run[value] for value in line.results])
                    for value, tensor in zip(line.results, results, strict=True):
                        # Without autocast, the remedy casts its results back.
                        is_cast = is_widened and not private.any_autocast_enabled()
                        run[value] = tensor.to(value.dtype) if is_cast else tensor
                elif type(line) is Operation:
                    is_wide = any(is_widened for *_, is_widened in opened)
                    try:
                        _operate(run, line, is_wide, is_own, is_strict)
                    except (RuntimeError, ValueError) as error:
                        if type(error) is Collective or tracer.violation:
                            raise
                        # It ran when it was traced, so a size in the trace may be to blame.
                        raise Unfit(
                            f"`{line.function.name}` raised {type(error).__name__}"
                        ) from None
                    for value in line.operands:
                        if value.last_use == line.number and value not in needed:
                            run.release(value)
        finally:
            for _, undo, _ in reversed(opened):
                undo.close()
        return [run[value] for value in self.results]

    def matches(self, results: Sequence[Tensor]) -> bool:
        """Whether an unchanged run has given what the program's Python did."""
        pairs = zip(self.samples, map(sample_of, results), strict=True)
        return all(then is None or (now is not None and is_close(then, now)) for then, now in pairs)


def _admit(run: Run, line: Line, *, may_copy: bool) -> None:
    """The outside tensors that it needs. One that is gone was made out of sight, as by NumPy."""
    used = line.operands if type(line) is Operation else getattr(line, "results", ())
    for value in (value for value in used if value not in run):
        if value.has_history:
            raise Unfit("a tensor was made out of sight")
        is_gone = value.ref() is None and value.copy is not None
        is_kept = is_gone and may_copy and not values.kinds_in(value.copy)  # type: ignore[arg-type]
        run[value] = run.copy_of(value) if is_kept else run.borrow(value)


def _enter(
    run: Run, line: Entered, tracer: Tracer, change: ModuleChange, is_strict: bool
) -> tuple[nn.Module, ExitStack, bool]:
    if (module := line.module()) is None:
        raise Unfit("a module that the step used is gone")
    inputs = [run[value] for value in line.inputs if value in run]
    named = {name: run[value] for name, value in line.keywords.items() if value in run}
    with ExitStack() as undo:
        undo.enter_context(tracer.inside(module, inputs, named))
        is_widened = change.entering(module, undo)
        if is_widened and is_strict:
            raise Unfit("the module's code may ask for the types of its tensors")
        return module, undo.pop_all(), is_widened


def _operate(run: Run, operation: Operation, is_wide: bool, is_own: bool, is_strict: bool) -> None:
    widen = partial(_widened, bool(operation.writes)) if is_wide else None
    *_, result = run.operate(
        operation, widen, autocast=() if is_wide else None, draws_anew=not is_own
    )
    if is_strict or not is_own:
        check_shapes(operation, result)
    if operation.answer is not None and ((is_strict and is_own) or may_steer(operation)):
        check_answer(operation, result)
    constants = (*operation.args, *operation.kwargs.values())
    if is_own and any(type(number) is float and math.isnan(number) for number in constants):
        raise Unfit("the NaN passes through Python")


def _widened(keeps_first: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
    wide = mapped([args, kwargs], lambda t: t.float() if t.dtype in _HALVES else t, Tensor)
    return (*args[:keeps_first], *wide[0][keeps_first:]), wide[1]


def sample_of(tensor: Tensor) -> Tensor | None:
    """Elements from all over it."""
    if not values.is_dense(tensor) or type(tensor) not in values.PLAIN or tensor.is_quantized:
        return None
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLED | 1].clone()


def is_close(then: Tensor, now: Tensor) -> bool:
    """As close as another order of summation leaves them."""
    if (then.shape, then.dtype) != (now.shape, now.dtype) or not then.is_floating_point():
        return then.shape == now.shape and bool((then == now).all())
    noise = torch.finfo(then.dtype).eps * (4 if then.dtype in _HALVES else 100)
    scale = float(then.double().nan_to_num(0.0, 0.0, 0.0).abs().mean()) if then.numel() else 0.0
    return torch.allclose(then.double(), now.double(), noise, noise * scale, equal_nan=True)
