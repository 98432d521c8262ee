"""Find the few layers that cost a quantised model its accuracy, and the change that restores it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from firstfault.compare import metrics
from firstfault.compare.job import Job, smallest
from firstfault.compare.quantisation.layers import FEWEST_VALUES, Layer
from firstfault.observations.divergence import Comparison, Difference, Fault, Kind, Proof, Remedy
from firstfault.observations.quantisation import Cause

_LIMIT = 3  # Floors, at the output.
_CURE = 2  # Leaving the suspects out must divide the error by this. The other layers still round.
_SLACK = 1.5  # A fix may leave this much more than leaving out every suspect does.
_RUINED = 0.5
_CHECKED = frozenset(["quantisation", "output"])
_REMEDIES = {
    Cause.SHARED_SCALE: Remedy.PER_CHANNEL,
    Cause.CLIPPED: Remedy.CALIBRATED,
    Cause.WIDE_RANGE: Remedy.CALIBRATED,
}


class Quantised(Protocol):
    @property
    def layers(self) -> Sequence[Layer]:
        """In the order in which they run."""

    def outputs(self, remedy: Remedy, chosen: Sequence[int]) -> metrics.Outputs:
        """With these layers changed. It may raise, if they cannot be."""

    def code(self, remedy: Remedy, chosen: Sequence[int]) -> tuple[str, ...]:
        """What asks the quantiser for that change, if we know which one was used."""


def compare_quantised(
    model: Quantised,
    expected: metrics.Outputs,
    got: metrics.Outputs,
    job: Job,
    elsewhere: Callable[[], Comparison | None],
) -> Comparison:
    """`elsewhere` looks for a fault that is still there with every layer in float."""
    layers, output = model.layers, metrics.output_change(expected, got)
    floors = [layer.measured.floor for layer in layers]
    comparison = Comparison(
        output=output,
        limit=_LIMIT * max(floors) if job.tolerance is None else job.tolerance,
        operations=tuple(layer.measured for layer in layers),
        checked=_CHECKED,
        scheme=layers[floors.index(max(floors))].loss.scheme,
    )
    before, limit = output.difference.error, comparison.limit
    if before <= limit:
        return comparison
    reruns: dict[tuple[Remedy, frozenset[int]], Difference] = {}

    def after(remedy: Remedy, chosen: Sequence[int]) -> Difference:
        if (key := (remedy, frozenset(chosen))) not in reruns:
            job.progress(f"rerun {len(reruns) + 1}, with {len(chosen)} layers {remedy.value}")
            try:
                reruns[key] = metrics.output_change(
                    expected, model.outputs(remedy, chosen)
                ).difference
            except Exception as error:
                reruns[key] = Difference(problem=type(error).__name__)
        return reruns[key]

    def left_out(chosen: Sequence[int]) -> float:
        return after(Remedy.LEFT_OUT, chosen).error

    everything = sorted(range(len(layers)), key=lambda n: layers[n].error)
    if left_out(everything) > limit and (other := elsewhere()) and other.faults:
        return other
    suspects = [n for n in everything if layers[n].loss.cause]
    if job.tolerance is not None:
        suspects, target = everything, limit
    else:
        best = left_out(suspects) if suspects else math.inf
        target = min(max(_SLACK * best, max(floors)), before / _CURE)

    def fewest(remedy: Remedy) -> list[int] | None:
        def cures(chosen: Sequence[int]) -> bool:
            return after(remedy, chosen).error <= target < math.inf

        return smallest(suspects, cures) if suspects and cures(suspects) else None

    # A change of scales keeps the layer quantised, so it is worth a little more error.
    causes = {layers[n].loss.cause for n in suspects}
    for remedy in dict.fromkeys(r for cause, r in _REMEDIES.items() if cause in causes):
        chosen = [
            n for n in suspects if _REMEDIES.get(layers[n].loss.cause or Cause.OUTLIER) is remedy
        ]
        enough = target if job.tolerance is not None else min(max(target, limit), before / _CURE)
        if after(remedy, chosen).error <= enough:
            return _with_fault(comparison, model, remedy, chosen, after(remedy, chosen))
    if found := fewest(Remedy.LEFT_OUT):
        return _with_fault(comparison, model, Remedy.LEFT_OUT, found, after(Remedy.LEFT_OUT, found))
    is_telling = output.difference.size >= FEWEST_VALUES or math.isinf(before)
    is_ruined = is_telling and before > max(_RUINED, _LIMIT * math.hypot(*floors))
    if job.tolerance is not None or is_ruined:
        return replace(comparison, faults=(Fault(kind=Kind.OUTPUT),))
    return comparison


def _with_fault(
    comparison: Comparison, model: Quantised, remedy: Remedy, chosen: list[int], after: Difference
) -> Comparison:
    layers, chosen = model.layers, sorted(chosen)
    # An outlier that one layer makes spoils the next one too, so the first of the worst is named.
    worst = max(min(layers[n].error, 1.0) for n in chosen)
    blamed = next(n for n in chosen if layers[n].error >= worst / 2)
    proof = Proof(
        remedy=remedy.value,
        suspects=tuple(layers[n].measured.operation for n in chosen),
        after=after,
        calls_changed=len(chosen),
        cured=True,
        code=model.code(remedy, chosen),
    )
    fault = Fault(
        kind=Kind.QUANTISATION,
        blamed=layers[blamed].measured,
        position=blamed,
        loss=layers[blamed].loss,
        count=len(chosen),
        proof=proof,
    )
    return replace(comparison, faults=(fault,))
