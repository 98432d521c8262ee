"""Two models of any frameworks: settle how far apart they may be, then look inside."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from firstfault.compare import metrics
from firstfault.compare.alignment.program import NodeFailed, Program
from firstfault.compare.alignment.study import compare_programs
from firstfault.compare.job import Job
from firstfault.compare.outputs_only import by_outputs
from firstfault.observations.divergence import Comparison, Variation

Judge = Callable[[metrics.Outputs], bool]  # Whether these outputs agree with the reference's.


@dataclass(frozen=True, kw_only=True)
class Contender:
    outputs: metrics.Outputs  # Of a run that nobody watched.
    program: Callable[[Judge], Program]  # A model may have several forms to choose from.
    floor: float
    versions: Mapping[str, str]
    variation: Variation | None = None
    noise: Callable[[], float] = float  # How far its own rounding takes it, if that can be told.


def compare_contenders(reference: Contender, candidate: Contender, job: Job) -> Comparison:
    expected, got = reference.outputs, candidate.outputs
    floor = max(reference.floor, candidate.floor)
    variation = reference.variation or candidate.variation
    is_exact = floor <= metrics.SINGLE and variation is None
    output = metrics.output_change(expected, got, exact=is_exact)
    limit = metrics.output_limit(floor) if job.tolerance is None else job.tolerance
    if is_exact and job.tolerance is None and limit < output.difference.error < math.inf:
        limit = metrics.output_limit(floor, reference.noise())

    def agrees(outputs: metrics.Outputs) -> bool:
        return metrics.output_change(expected, outputs, exact=is_exact).difference.error <= limit

    comparison = by_outputs(output, limit, variation)
    if variation is None:  # Otherwise its inner tensors would match nothing.
        try:
            programs = reference.program(agrees), candidate.program(agrees)
            comparison = compare_programs(*programs, job, output=output, floor=floor, limit=limit)
        except NodeFailed as error:
            comparison = replace(comparison, gaps=(str(error),))
    unpaired = [name for name in expected if name not in metrics.paired(expected, got)]
    gaps = (*comparison.gaps, *(f"the candidate has no output like `{n}`" for n in unpaired[:3]))
    return replace(comparison, versions={**reference.versions, **candidate.versions}, gaps=gaps)
