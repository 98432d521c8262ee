"""Read a shadowed run: where the error jumps, and which earlier operations could be behind that."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from firstfault.compare import metrics
from firstfault.compare.backends.torch.shadow import Step
from firstfault.compare.backends.torch.tracing import Site

_GAIN = 6  # Of the error, in one operation.
_NOTICEABLE = 8  # Roundings.
_LOOP_CALLS = 32
_DOMINANT = 2 / 3
_MOST_ANCESTORS = 12
# A near tie that falls the other way is no operation's fault.
_SELECTIONS = frozenset(
    ["argmax", "argmin", "argsort", "sort", "topk", "max", "min", "gt", "ge", "lt", "le", "sign"]
)


@dataclass(frozen=True)
class Symptom:
    index: int
    suspects: tuple[int, ...]
    error_before: float
    is_hard: bool  # More than rounding: a value that does not fit, a wrong kernel, an exception.
    grows: bool  # Otherwise the loss is plain to see here, and is amplified elsewhere.
    backward: bool = False


def symptoms(steps: Sequence[Step], floor: float, tolerance: float | None) -> list[Symptom]:
    calls = Counter(step.site for step in steps)
    found, looping = [], set()
    for index, step in enumerate(steps):
        if step.is_view:
            continue
        before = max((steps[parent].error for parent in step.parents), default=0.0)
        is_born_here = math.isinf(step.error) and not math.isinf(before)
        is_hard = is_born_here or is_abnormal(step, tolerance) or step.overwrote is not None
        is_noticeable = _NOTICEABLE * floor < step.error < math.inf
        # A product with weights may cancel to almost nothing, and a small tensor may by chance.
        can_amplify = not step.has_matrix and step.site.name not in _SELECTIONS
        jumps = can_amplify and is_noticeable and step.error > _GAIN * max(before, floor)
        drifts = can_amplify and is_noticeable and calls[step.site] >= _LOOP_CALLS
        drifts = drifts and step.site not in looping and _feeds_itself(steps, index)
        if drifts:
            looping.add(step.site)
        if is_hard or step.exception or jumps or drifts or step.loses_count:
            suspects = _ancestors(steps, [index])
            found.append(Symptom(index, suspects, before, is_hard or bool(step.exception), jumps))
    return found + _in_backward(steps, floor, tolerance)


def is_abnormal(step: Step, tolerance: float | None, *, backward: bool = False) -> bool:
    own = step.own_backward if backward else step.measured.own
    if own is None or not step.measured.operation.dtype.startswith(("float", "bfloat")):
        return False
    return own.error > (metrics.own_limit(step.measured.floor) if tolerance is None else tolerance)


def largest_term(
    steps: Sequence[Step], index: int, cure: Collection[Site]
) -> tuple[int, float] | None:
    """For a sum that overflows: the operation that makes most of it, and how much of it.

    A bare majority counts only if the cure widens that operation.
    """
    share, source = 1.0, index
    while lead := steps[source].lead:  # A residual stream is a sum of sums.
        source, share = lead[0], share * lead[1]
        while steps[source].is_view and steps[source].parents:
            source = steps[source].parents[0]
    step = steps[source]
    is_most = share > (0.5 if step.site in cure else _DOMINANT)
    is_computed = source != index and not step.measured.operation.is_stored
    return (source, min(share, 1.0)) if is_most and is_computed else None


def _feeds_itself(steps: Sequence[Step], index: int) -> bool:
    """Whether this is a running sum or product: an earlier call of it is a near ancestor."""
    site = steps[index].site
    parents = [p for parent in steps[index].parents for p in (parent, *steps[parent].parents)]
    return any(steps[parent].site == site for parent in parents)


def _in_backward(steps: Sequence[Step], floor: float, tolerance: float | None) -> list[Symptom]:
    """Operations that receive a sound gradient and pass on one that is not."""
    found = []
    # A tensor's gradient is the sum over its readers, and one of them may have been spoilt already.
    spoilt = {p for s in steps if s.gradient and not s.gradient.is_finite for p in s.parents}
    for index, step in reversed(list(enumerate(steps))):
        if step.gradient is None or not step.gradient.is_finite or step.is_view:
            continue
        passed = [g.error for p in step.parents if p not in spoilt and (g := steps[p].gradient)]
        worst = max(passed, default=0.0)
        jumps = worst > max(_NOTICEABLE * floor, _GAIN * step.gradient.error, 0.5)
        if math.isinf(worst) or (jumps and not step.has_matrix):
            suspects = _ancestors(steps, [index])
            found.append(
                Symptom(
                    index, suspects, step.gradient.error, math.isinf(worst), True, backward=True
                )
            )
        elif is_abnormal(step, tolerance, backward=True):
            found.append(Symptom(index, (index,), step.gradient.error, False, True, backward=True))
    return found


def _ancestors(steps: Sequence[Step], start: list[int]) -> tuple[int, ...]:
    """The nearest operations that round, as far back as the last product with weights."""
    found: list[int] = []
    sites: set[Site] = set()
    pending, seen = deque(start), set(start)
    while pending and len(sites) < _MOST_ANCESTORS:
        index = pending.popleft()
        step = steps[index]
        rounds = not step.is_view and step.measured.floor > metrics.SINGLE
        if step.site not in sites and (rounds or index in start):
            found.append(index)
            sites.add(step.site)
        if not step.has_matrix:
            fresh = [parent for parent in step.parents if parent not in seen]
            seen.update(fresh)
            pending.extend(fresh)
    return tuple(sorted(found))
