"""Tell rounding from a real difference, in two traces."""

from __future__ import annotations

import math

from firstfault.diff import frontier, parting, updating
from firstfault.diff.causes import Case, Cause
from firstfault.diff.runs import Run
from firstfault.diff.traces import Operation, Value

_OF_KERNELS = ("kernel", "gradient")
_ONE_UPDATE = 100  # It moves a weight by about a hundredth, so its errors are that small.


def asks_for_more(cause: Cause) -> bool:
    """Whether the programs ask for different things, as far as that can be told from drift."""
    return cause.kind != "unexplained" and not (cause.may_be_rounding and cause.kind in _OF_KERNELS)


def cause_within(case: Case, tolerance: float) -> Cause | None:
    """Values that are no further apart count as the same."""
    case.before.tolerance = case.after.tolerance = tolerance
    if tolerance:  # A setting of the optimizer may move the weights by less.
        steps = [_steps(run) for run in (case.before, case.after)]
        for old, new in zip(*steps, strict=False):
            if any(c.is_numeric for c in parting.changed("", old.constants, new.constants)):
                return updating.other_step(case, old, new)
    return frontier.explain(case)


def _steps(run: Run) -> list[Operation]:
    return [op for op in run.operations if op.name == "step" and op.count == run.count]


def floor_of(case: Case) -> float:
    values = (value for run in (case.before, case.after) for value in run.lost())
    return parting.floor_of(value.dtype for value in values if value.sample)


def error_of(case: Case) -> float:
    """Of the update's gradients. Where those have the same bits, of the weights that it leaves."""
    runs = case.before, case.after
    if error := _pooled(*(run.gradients() for run in runs)):
        return error
    weights = (
        [run.value(w["after"]) for w in run.update["weights"] if w["has_grad"]] for run in runs
    )
    return _ONE_UPDATE * _pooled(*weights)


def _pooled(theirs: list[Value], ours: list[Value]) -> float:
    """Of all together: the gradient of a bias before a norm layer is nothing but rounding."""
    theirs, ours = ([value for value in side if value.sample] for side in (theirs, ours))
    if sorted(value.shape for value in theirs) != sorted(value.shape for value in ours):
        return math.inf
    errors = [
        min(own.error(other) for other in theirs if other.shape == own.shape) * own.sample[-1]
        for own in ours
    ]
    error = math.hypot(*errors) / (math.hypot(*(own.sample[-1] for own in ours)) or 1)
    return error if math.isfinite(error) else math.inf
