"""A port that writes into a tensor which the reference leaves alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from firstfault.compare import metrics
from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.tracing import Function, Side, Site, Tracer, written_by
from firstfault.compare.job import Job, smallest
from firstfault.observations.divergence import Comparison, Difference, Fault, Kind, Operation, Proof
from firstfault.watched.trees import mapped

_MOST_FAMILIES = 16


class _Copying(Tracer):
    """At the chosen sites, a call that works in place gets a copy to write into."""

    def __init__(self, chosen: Collection[Site] = ()) -> None:
        super().__init__()
        self._chosen = chosen
        self.writers: dict[Site, Operation] = {}
        self.changed: Counter[Site] = Counter()

    def begin(self, model: nn.Module, call: Call) -> None:
        super().begin(model, call)
        self.inputs = call.tensors()

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if written := written_by(function, args, kwargs):
            site = self.site(function)
            self.writers.setdefault(site, self.describe(function, written[0]))
            if site in self._chosen:
                self.changed[site] += 1
                args, kwargs = mapped(
                    [args, kwargs], lambda t: t.clone() if t is written[0] else t, Tensor
                )
        return function(*args, **kwargs)


def with_overwrites(
    comparison: Comparison, reference: Side, candidate: Side, job: Job
) -> Comparison:
    comparison = replace(comparison, checked=comparison.checked | {Kind.OVERWRITE.value})
    ours, theirs = _Copying(), _Copying()
    expected, faults = reference.run(ours), comparison.faults
    candidate.run(theirs)
    is_open = faults and comparison.variation is None
    if is_open and (fault := _writer(comparison, expected, candidate, theirs.writers, job)):
        return replace(comparison, faults=(fault,))
    if (names := _changed(candidate, theirs)) and not _changed(reference, ours):
        faults = (*faults, Fault(kind=Kind.OVERWRITE, tensor=f"`{names[0]}`"))
    return replace(comparison, faults=faults)


def _changed(side: Side, run: _Copying) -> list[str]:
    before = side.call.tensors()
    arrays = {n: map(running.as_array, (before[n], t)) for n, t in run.inputs.items()}
    return [name for name, pair in arrays.items() if metrics.difference(*pair).error]


def _writer(
    comparison: Comparison,
    expected: metrics.Outputs,
    candidate: Side,
    writers: dict[Site, Operation],
    job: Job,
) -> Fault | None:
    """The alignment blames the reader of a spoilt tensor. A copy for the writer shows better."""

    def error_with(tracer: _Copying) -> Difference:
        job.progress("giving in-place operations a copy")
        try:
            return metrics.output_change(expected, candidate.run(tracer), exact=True).difference
        except Exception as error:  # Later code counted on the write.
            return Difference(problem=type(error).__name__)

    def cures(sites: list[Site]) -> bool:
        return error_with(_Copying(sites)).error <= comparison.limit

    families = list(dict.fromkeys(site.family for site in writers))[:_MOST_FAMILIES]
    groups = ([site for site in writers if site.family == family] for family in families)
    if (group := next(filter(cures, groups), None)) is None:
        return None
    sites = smallest(group, cures)
    after, first = error_with(tracer := _Copying(sites)), comparison.faults[0]
    rows = enumerate(comparison.operations)
    position = next(
        (n for n, m in rows if replace(m.operation, constants="") == writers[sites[0]]), None
    )
    if position is None:
        return None
    proof = Proof(
        remedy="given a copy",
        suspects=tuple(writers[site] for site in sites),
        after=after,
        calls_changed=sum(tracer.changed.values()),
        cured=True,
    )
    return Fault(
        kind=Kind.OVERWRITE,
        blamed=comparison.operations[position],
        position=position,
        symptom=first.blamed if first.position != position else None,
        tensor="its operand",
        count=len(sites),
        proof=proof,
        capsule=first.capsule,
    )
