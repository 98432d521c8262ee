"""A PyTorch model against the same model written, or exported, another way."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from firstfault.compare import metrics
from firstfault.compare.alignment.program import Program
from firstfault.compare.alignment.study import compare_programs
from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.program import TorchProgram
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.tracing import Function, Side, Tracer
from firstfault.compare.job import Job, one_line
from firstfault.compare.outputs_only import by_outputs, variation_of
from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison, Fault, Kind, Operation, Variation


def checked_outputs(
    side: Side, role: str = "reference"
) -> tuple[metrics.Outputs, Variation | None]:
    """The outputs, and how a run with other random numbers differs from them."""
    try:
        first, second = side.run(), side.run(seed=1)
    except UsageError:
        raise
    except Exception as error:
        given = (
            f"{running.dtype_name(t.dtype)}{list(t.shape)}" for t in side.call.tensors().values()
        )
        raise UsageError(
            f"the {role} fails on its input ({', '.join(given)}): {one_line(error)}"
        ) from error
    if variation := variation_of(role, first, second, floor_of(side)):
        side.run(drawing := _FirstRandom())
        variation = replace(variation, operation=drawing.operation)
    return first, variation


class _FirstRandom(Tracer):
    operation: Operation | None = None

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        state, result = torch.get_rng_state(), function(*args, **kwargs)
        if self.operation is None and not torch.equal(state, torch.get_rng_state()):
            made = running.tensors_in(result)
            self.operation = self.describe(function, made[0]) if made else None
        return result


def floor_of(side: Side) -> float:
    types = {t.dtype for t in (*side.model.parameters(), *side.call.tensors().values())}
    names = map(running.dtype_name, filter(None, {*types, side.autocast}))
    return max(metrics.SINGLE, *map(metrics.roundoff, names), 0.0)


def own_noise(side: Side, expected: metrics.Outputs) -> float:
    """How far the reference's rounding takes it from the same model in float64."""
    try:
        exact = Side(*running.converted(side.model, side.call, torch.float64)).run()
    except Exception:  # Not every model runs in float64.
        return 0.0
    error = metrics.output_change(exact, expected).difference.error
    return error if error < 1e-3 else 0.0  # More than that is another path, and not rounding.


def compare_models(
    model: nn.Module, call: Call, port: nn.Module, own: Call | None, job: Job
) -> Comparison:
    if own is None:  # Floats take the type of its weights, if those are all of one.
        types = list({parameter.dtype for parameter in port.parameters()})
        own = call.map(lambda t: t.to(types[0]) if t.is_floating_point() and len(types) == 1 else t)
    candidate = Side(port, _fed(call, own))
    comparison = compare_sides(Side(model, call), candidate, job)
    comparison = replace(comparison, checked=comparison.checked | {Kind.OVERWRITE.value})
    if name := _overwritten(candidate, besides=Side(model, call)):
        overwrite = Fault(kind=Kind.OVERWRITE, tensor=f"`{name}`")
        return replace(comparison, faults=(*comparison.faults, overwrite))
    return comparison


def compare_sides(reference: Side, candidate: Side, job: Job) -> Comparison:
    reference, candidate = (replace(side, backward=False) for side in (reference, candidate))
    job.progress("running the candidate")
    got, variation = checked_outputs(candidate, "candidate")
    floor = floor_of(candidate)
    return compare_with(reference, got, lambda _: TorchProgram(candidate), floor, variation, job)


def compare_with(
    reference: Side,
    got: metrics.Outputs,
    program: Callable[[Callable[[metrics.Outputs], bool]], Program],
    floor: float,
    variation: Variation | None,
    job: Job,
) -> Comparison:
    """`program` gives the candidate to look into. It is told how to judge a set of outputs."""
    job.progress("running the reference")
    expected, own_variation = checked_outputs(reference)
    floor, variation = max(floor, floor_of(reference)), own_variation or variation
    is_exact = floor <= metrics.SINGLE and variation is None
    output = metrics.output_change(expected, got, exact=is_exact)
    limit = metrics.output_limit(floor) if job.tolerance is None else job.tolerance
    if is_exact and job.tolerance is None and limit < output.difference.error < math.inf:
        limit = metrics.output_limit(floor, own_noise(reference, expected))
    if variation:  # Its inner tensors would match nothing.
        return replace(by_outputs(output, limit, variation), versions=running.VERSIONS)

    def agrees(outputs: metrics.Outputs) -> bool:
        return metrics.output_change(expected, outputs, exact=is_exact).difference.error <= limit

    comparison = compare_programs(
        TorchProgram(reference), program(agrees), job, output=output, floor=floor, limit=limit
    )
    unpaired = [name for name in expected if name not in metrics.paired(expected, got)]
    gaps = tuple(f"the candidate has no output like `{name}`" for name in unpaired[:3])
    return replace(comparison, versions=running.VERSIONS, gaps=gaps)


def _fed(call: Call, own: Call) -> Call:
    """The reference's inputs in the places, types and layouts that the port's own inputs have."""
    ours, theirs = call.tensors(), own.tensors()
    if len(ours) != len(theirs):
        return own
    order = theirs if ours.keys() == theirs.keys() else ours
    given = {id(own): ours[name] for name, own in zip(order, theirs.values(), strict=True)}

    def chosen(tensor: Tensor) -> Tensor:
        wanted = given.get(id(tensor), tensor).to(tensor)
        is_rearranged = wanted.numel() == tensor.numel() and torch.equal(
            wanted.reshape(-1).sort().values, tensor.reshape(-1).sort().values
        )
        is_listed = any(
            t.shape == tensor.shape and torch.equal(t.to(tensor), tensor) for t in ours.values()
        )
        return tensor if is_rearranged or is_listed else wanted

    return own.map(chosen)


class _Inputs(Tracer):
    def begin(self, model: nn.Module, call: Call) -> None:
        self.tensors = call.tensors()


def _overwritten(side: Side, *, besides: Side) -> str | None:
    """An input that the candidate changes, where the reference changes none."""

    def changed(one: Side) -> list[str]:
        one.run(seen := _Inputs())
        before = one.call.tensors()
        arrays = {n: map(running.as_array, (before[n], t)) for n, t in seen.tensors.items()}
        return [name for name, pair in arrays.items() if metrics.difference(*pair).error]

    names = changed(side)
    return names[0] if names and not changed(besides) else None
