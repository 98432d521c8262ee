"""A model against itself under `torch.compile`.

Hooks inside compiled code would break up the fused kernels that are under test. So the unit is
the module: each is compiled alone, from the outside in, and given the reference's inputs.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from firstfault.compare import metrics
from firstfault.compare.backends.torch import ports, running, tracing
from firstfault.compare.backends.torch.running import Call, as_array
from firstfault.compare.backends.torch.tracing import Side
from firstfault.compare.job import Job, one_line, smallest
from firstfault.compare.outputs_only import by_outputs
from firstfault.compare.saving import save_operation
from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison, Fault, Kind, Measured, Operation, Proof
from firstfault.watch import sites


def compare(model: nn.Module, call: Call, job: Job) -> Comparison:
    reference = Side(model, call, backward=job.backward)
    expected, variation = ports.checked_outputs(reference)
    job.progress("compiling the model")
    try:
        got = _compiled(reference)
    except Exception as error:
        raise UsageError(f"torch.compile fails on this model: {one_line(error)}") from error
    output, floor = metrics.output_change(expected, got), ports.floor_of(reference)
    limit = metrics.output_limit(floor) if job.tolerance is None else job.tolerance
    if job.tolerance is None and output.difference.error > limit:
        limit = metrics.output_limit(floor, ports.own_noise(reference, expected))
    comparison = replace(by_outputs(output, limit, variation), versions=running.VERSIONS)
    if variation or not comparison.faults:
        return comparison
    search = _Search(reference, floor, limit, job)
    culprits = search.culprits("")
    if not culprits:
        # Fused half-precision kernels round less often than the reference does.
        is_rounding = floor > metrics.SINGLE and output.difference.is_finite
        return (
            replace(comparison, faults=()) if is_rounding and job.tolerance is None else comparison
        )

    def error_without(names: Sequence[str]) -> Any:
        job.progress(f"compiling the model without {len(names)} of its modules")
        return metrics.output_change(expected, _compiled(reference, names, search.eager)).difference

    if error_without(culprits).error <= limit:
        culprits = smallest(culprits, lambda names: error_without(names).error <= limit)
    search.eager.clear()
    after, rows = error_without(culprits), list(search.rows.values())
    blamed = search.rows[culprits[0]]
    proof = Proof(
        remedy="left uncompiled",
        suspects=tuple(search.rows[name].operation for name in culprits),
        after=after,
        calls_changed=sum(search.eager),
        cured=after.error <= limit and all(search.eager),
    )
    fault = Fault(
        kind=Kind.OPERATION,
        blamed=blamed,
        position=rows.index(blamed),
        count=len(culprits),
        proof=proof,
        saved=save_operation(job.out, blamed.operation, search.tensors[culprits[0]]),
    )
    return replace(comparison, operations=tuple(rows), faults=(fault,))


def _compiled(
    side: Side, spared: Sequence[str] = (), eager: list[bool] | None = None
) -> metrics.Outputs:
    """`eager` is told, at each call of a spared module, whether it really ran uncompiled."""

    def spare(module: nn.Module) -> None:
        forward = module.forward

        def plain(*args: Any, **kwargs: Any) -> Any:
            if eager is not None:
                eager.append(not torch.compiler.is_compiling())
            return forward(*args, **kwargs)

        module.forward = torch.compiler.disable(plain)

    def prepare(model: nn.Module) -> None:
        torch.compiler.reset()  # After a few recompilations PyTorch would silently stay eager.
        for name in spared:
            spare(model.get_submodule(name))
        model.forward = torch.compile(model.forward)

    return side.run(prepare=prepare)


class _Search:
    def __init__(self, reference: Side, floor: float, limit: float, job: Job) -> None:
        self._reference, self._floor, self._limit, self._job = reference, floor, limit, job
        self.rows: dict[str, Measured] = {}
        self.tensors: dict[str, dict[str, metrics.Array]] = {}
        self.eager: list[bool] = []

    def culprits(self, path: str) -> list[str]:
        """The innermost modules under this one that go wrong when compiled alone."""
        found = []
        for name, call in self._calls_under(path).items():
            if self._differs(name, call):
                found += self.culprits(name) or [name]
        return found

    def _calls_under(self, path: str) -> dict[str, Call]:
        """The first call of each module that this one calls itself."""
        calls: dict[str, Call] = {}
        stack: list[str] = []

        def enter(name: str, args: Any, kwargs: Any) -> None:
            if stack[-1:] == [path] and name not in calls:
                calls[name] = running.private_inputs(Call(args, kwargs))
            stack.append(name)

        def leave(*_: Any) -> None:
            stack.pop()

        def prepare(model: nn.Module) -> None:
            for name, module in model.named_modules():
                module.register_forward_pre_hook(
                    lambda _, args, kwargs, name=name: enter(name, args, kwargs), with_kwargs=True
                )
                module.register_forward_hook(leave)

        self._reference.run(prepare=prepare)
        return calls

    def _differs(self, name: str, call: Call) -> bool:
        module = self._reference.model.get_submodule(name)
        self._job.progress(f"compiling {name} alone")
        side = replace(self._reference, model=module, call=call)
        try:
            expected, got = side.run(), _compiled(side)
            change = metrics.output_change(expected, got)
        except Exception:  # It cannot run apart from its parent, or it returns no tensor.
            return False
        result = torch.from_numpy(expected[change.name])
        operation = _described(name, module, tracing.of_tensor("forward", result))
        self.rows[name] = Measured(operation, change.difference, None, self._floor)
        if change.difference.error <= self._limit:
            return False
        given = {f"input.{n}": as_array(t) for n, t in enumerate(call.tensors().values())}
        self.tensors[name] = given | {
            "reference": expected[change.name],
            "candidate": got[change.name],
        }
        return True


def _described(name: str, module: nn.Module, operation: Operation) -> Operation:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    location = None
    if code and sites.owner(code.co_filename) == sites.USER:
        file = code.co_filename.removeprefix(os.path.join(os.getcwd(), ""))
        location = replace(sites.locate(code.co_filename, code.co_firstlineno), file=file)
    return replace(operation, module=name, module_type=type(module).__name__, location=location)
