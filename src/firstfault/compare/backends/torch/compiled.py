"""A model against itself under `torch.compile`.

Hooks inside compiled code would break up the fused kernels that are under test. So each
module is compiled alone, from the outside in, on the reference's inputs; then parts of its graph.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from firstfault.compare import lines, metrics
from firstfault.compare.backends.torch import ports, running, tracing
from firstfault.compare.backends.torch.arbiter import Arbiter
from firstfault.compare.backends.torch.compiled_graph import Miscompiled, narrowed
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.tracing import Side
from firstfault.compare.job import Job, one_line, smallest
from firstfault.compare.outputs_only import by_outputs, ruled
from firstfault.errors import UsageError
from firstfault.observations.divergence import (
    Comparison,
    Difference,
    Fault,
    Kind,
    Measured,
    Operation,
    Proof,
)
from firstfault.watched import sites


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
    arbiter = Arbiter(reference, expected, floor)
    if job.tolerance is None and output.difference.error > limit:
        limit = metrics.output_limit(floor, arbiter.noise())
    comparison = replace(by_outputs(output, limit, variation), versions=running.VERSIONS)
    if variation or not comparison.faults:
        return comparison
    job.progress("running the reference in float64")
    ruling = arbiter.ruling(got, limit)
    is_excused = bool(ruling and ruling.is_excused)
    search = _Search(reference, floor, limit, job)
    culprits = search.culprits("")
    # Fused half-precision kernels round less often than the reference does.
    is_rounding = floor > metrics.SINGLE and output.difference.is_finite
    if not culprits and is_rounding and job.tolerance is None:
        return ruled(replace(comparison, faults=()), ruling if is_excused else None, None)
    proof = search.proof(culprits, expected) if culprits else None
    name = (proof.suspects[0].module or "") if proof else ""
    job.progress("compiling parts of the graph")
    # Float64 excuses all that follows an ill-conditioned operation, but not a fault before it.
    trial = search.differing if is_excused and not name else search.trial
    part = narrowed(search.wrong[name].side if name else reference, trial)
    part = part if part and search.is_wrong(part) else None
    if not (part or name):
        return ruled(comparison, ruling, job.tolerance)
    comparison = ruled(comparison, None if is_excused else ruling, job.tolerance)
    rows = list(search.rows.values())
    if part:
        kind = type(model.get_submodule(name)).__name__
        steps = tuple(replace(s, module=name or None, module_type=kind) for s in part.steps)
        location = steps[-1].location or (search.rows[name].operation.location if name else None)
        rows.append(Measured(replace(steps[-1], location=location), part.difference, None, floor))
    blamed = rows[-1] if part else search.rows[name]
    fault = Fault(
        kind=Kind.OPERATION,
        blamed=blamed,
        position=rows.index(blamed),
        candidate_steps=steps if part else (),
        count=len(proof.suspects) if proof else 1,
        proof=proof,
        capsule=(part or search.wrong[name]).saved(job.out),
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
        self.wrong: dict[str, Miscompiled] = {}

    def culprits(self, path: str) -> list[str]:
        """The innermost modules under this one that go wrong when compiled alone."""
        found = []
        for name, call in self._calls_under(path).items():
            if self._differs(name, call):
                found += self.culprits(name) or [name]
        return found

    def proof(self, culprits: list[str], expected: metrics.Outputs) -> Proof:
        eager: list[bool] = []

        def error_without(names: Sequence[str]) -> Difference:
            self._job.progress(f"compiling the model without {len(names)} of its modules")
            eager.clear()
            got = _compiled(self._reference, names, eager)
            return metrics.output_change(expected, got).difference

        after = error_without(culprits)
        if len(culprits) > 1 and after.error <= self._limit:
            culprits = smallest(culprits, lambda names: error_without(names).error <= self._limit)
            after = error_without(culprits)
        return Proof(
            remedy="left uncompiled",
            suspects=tuple(self.rows[name].operation for name in culprits),
            after=after,
            calls_changed=sum(eager),
            cured=after.error <= self._limit and all(eager),
        )

    def differing(self, side: Side) -> Miscompiled | None:
        found = _alone(side)
        return found if found and found.difference.error > self._limit else None

    def trial(self, side: Side) -> Miscompiled | None:
        found = self.differing(side)
        return found if found and self.is_wrong(found) else None

    def is_wrong(self, found: Miscompiled) -> bool:
        """Float64 must side with the uncompiled result."""
        if found.difference.error <= self._limit:
            return False
        expected, got = ({found.output: result} for result in found.results)
        ruling = Arbiter(found.side, expected, self._floor).ruling(got, self._limit)
        return not (ruling and ruling.is_excused)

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
        found = _alone(replace(self._reference, model=module, call=call))
        if found is None:
            return False
        result = tracing.of_tensor("forward", torch.from_numpy(found.results[0]))
        operation = _described(name, module, result)
        self.rows[name] = Measured(operation, found.difference, None, self._floor)
        if self.is_wrong(found):
            self.wrong[name] = found
        return name in self.wrong


def _alone(side: Side) -> Miscompiled | None:
    try:
        expected, got = side.run(), _compiled(side)
        change = metrics.output_change(expected, got)
    except Exception:  # It cannot run apart from its parent, or it returns no tensor.
        return None
    results = expected[change.name], got[change.name]
    return Miscompiled(side, change.name, results, change.difference)


def _described(name: str, module: nn.Module, operation: Operation) -> Operation:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    location = None
    if code and sites.owner(code.co_filename) == sites.USER:
        location = lines.relative(sites.locate(code.co_filename, code.co_firstlineno))
    return replace(operation, module=name, module_type=type(module).__name__, location=location)
