"""Two models of any frameworks: settle how far apart they may be, then look inside."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from firstfault.compare import metrics
from firstfault.compare.alignment import windows
from firstfault.compare.alignment.program import NodeFailed, Observer, Program, Result
from firstfault.compare.alignment.study import compare_programs
from firstfault.compare.job import Job
from firstfault.compare.outputs_only import by_outputs, ruled
from firstfault.compare.saving import Excerpt
from firstfault.observations.divergence import Comparison, Ruling, Variation

Judge = Callable[[metrics.Outputs], bool]  # Whether these outputs agree with the reference's.
Cut = Callable[[metrics.Outputs], metrics.Outputs]  # To the slices that the other side has too.


@dataclass(frozen=True, kw_only=True)
class Contender:
    outputs: metrics.Outputs  # Of a run that nobody watched.
    program: Callable[[Judge], Program]  # A model may have several forms to choose from.
    floor: float
    versions: Mapping[str, str]
    variation: Variation | None = None
    noise: Callable[[], float] = float  # How far its own rounding takes it, if that can be told.
    ruling: Callable[[metrics.Outputs, float, Cut], Ruling | None] = lambda got, limit, cut: None
    inputs: Mapping[str, metrics.Array] = field(default_factory=dict)


@dataclass(frozen=True)
class _Cropped:
    program: Program
    cut: Cut

    def run(self, observer: Observer) -> Result:
        result = self.program.run(observer)
        return replace(result, outputs=self.cut(result.outputs))

    def excerpt(self, indices: Sequence[int]) -> Excerpt | None:
        return self.program.excerpt(indices)


def cuts_of(reference: Contender, candidate: Contender) -> tuple[Cut, Cut]:
    """Where one side's input is padded or in a batch, its outputs are cut to the same slice."""
    frame = windows.frame_between(reference.inputs, candidate.inputs)
    found = windows.cropped(reference.outputs, candidate.outputs, frame) if frame else {}
    theirs = {name: window.of_reference for name, (_, window) in found.items()}
    ours = {other: window.of_candidate for other, window in found.values()}
    return (
        lambda outputs: {n: theirs[n](a) if n in theirs else a for n, a in outputs.items()},
        lambda outputs: {n: ours[n](a) if n in ours else a for n, a in outputs.items()},
    )


def compare_contenders(reference: Contender, candidate: Contender, job: Job) -> Comparison:
    theirs, ours = cuts_of(reference, candidate)
    expected, got = theirs(reference.outputs), ours(candidate.outputs)
    floor = max(reference.floor, candidate.floor)
    variation = reference.variation or candidate.variation
    is_exact = floor <= metrics.SINGLE and variation is None
    output = metrics.output_change(expected, got, exact=is_exact)
    limit = metrics.output_limit(floor) if job.tolerance is None else job.tolerance
    if is_exact and job.tolerance is None and limit < output.difference.error < math.inf:
        limit = metrics.output_limit(floor, reference.noise())

    def agrees(outputs: metrics.Outputs) -> bool:
        change = metrics.output_change(expected, ours(outputs), exact=is_exact)
        return change.difference.error <= limit

    comparison = by_outputs(output, limit, variation)
    if variation is None:  # Otherwise its inner tensors would match nothing.
        try:
            programs = (
                _Cropped(reference.program(agrees), theirs),
                _Cropped(candidate.program(agrees), ours),
            )
            comparison = compare_programs(*programs, job, output=output, floor=floor, limit=limit)
        except NodeFailed as error:
            comparison = replace(comparison, gaps=(str(error),))
        # A narrower candidate that is far off has lost precision, whatever amplifies that.
        if comparison.faults and candidate.floor <= reference.floor:
            job.progress("running the reference in float64")
            comparison = ruled(comparison, reference.ruling(got, limit, theirs), job.tolerance)
    unpaired = [name for name in expected if name not in metrics.paired(expected, got)]
    gaps = (*comparison.gaps, *(f"the candidate has no output like `{n}`" for n in unpaired[:3]))
    return replace(comparison, versions={**reference.versions, **candidate.versions}, gaps=gaps)
