"""A PyTorch model against the same model written, or exported, another way."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from firstfault.compare import metrics
from firstfault.compare.alignment.contenders import Contender, compare_contenders, cuts_of
from firstfault.compare.backends.torch import in_place, running
from firstfault.compare.backends.torch.arbiter import Arbiter
from firstfault.compare.backends.torch.program import TorchProgram
from firstfault.compare.backends.torch.repairs import with_repair
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.tracing import Function, Side, Tracer
from firstfault.compare.job import Job, one_line
from firstfault.compare.outputs_only import variation_of
from firstfault.errors import UsageError
from firstfault.frameworks.torch.base.values import dtype_name
from firstfault.observations.divergence import Comparison, Operation, Variation


def checked_outputs(
    side: Side, role: str = "reference"
) -> tuple[metrics.Outputs, Variation | None]:
    """The outputs, and how a run with other random numbers differs from them."""
    try:
        first, second = side.run(), side.run(seed=1)
    except UsageError:
        raise
    except Exception as error:
        given = (f"{dtype_name(t.dtype)}{list(t.shape)}" for t in side.call.tensors().values())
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
    names = map(dtype_name, filter(None, {*types, side.autocast}))
    return max(metrics.SINGLE, *map(metrics.roundoff, names), 0.0)


def contender(side: Side, role: str, job: Job) -> Contender:
    job.progress(f"running the {role}")
    outputs, variation = checked_outputs(side, role)
    arbiter = Arbiter(side, outputs, floor_of(side))
    return Contender(
        outputs=outputs,
        program=lambda _: TorchProgram(side),
        floor=floor_of(side),
        versions=running.VERSIONS,
        variation=variation,
        noise=arbiter.noise,
        ruling=arbiter.ruling,
        inputs={name: running.as_array(t) for name, t in side.call.tensors().items()},
    )


def sides(model: nn.Module, call: Call, port: nn.Module, own: Call | None) -> tuple[Side, Side]:
    if own is None:  # Floats take the type of its weights, if those are all of one.
        types = list(
            {p.dtype for p in port.parameters() if p.dtype.is_floating_point and p.itemsize > 1}
        )
        own = call.map(lambda t: t.to(types[0]) if t.is_floating_point() and len(types) == 1 else t)
    else:
        given = {name: running.as_array(tensor) for name, tensor in call.tensors().items()}
        own = own.fed(given, running.as_array, running.like)
    return Side(model, call), Side(port, own)


def compare_ports(reference: Side, candidate: Side, job: Job) -> Comparison:
    comparison = compare_sides(reference, candidate, job)
    return in_place.with_overwrites(comparison, reference, candidate, job)


def compare_sides(reference: Side, candidate: Side, job: Job) -> Comparison:
    reference, candidate = (replace(side, backward=False) for side in (reference, candidate))
    both = contender(reference, "reference", job), contender(candidate, "candidate", job)
    theirs, ours = cuts_of(*both)
    return with_repair(
        compare_contenders(*both, job),
        reference,
        candidate,
        (both[0].outputs, both[1].outputs),
        lambda expected, got: metrics.output_change(theirs(expected), ours(got)).difference,
    )
