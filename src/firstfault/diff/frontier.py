"""Walk back from the differing weights to the first operation whose operands both runs have."""

from __future__ import annotations

from collections.abc import Sequence

from firstfault.diff import calls, data, draws, steps, updating
from firstfault.diff.causes import Case, Cause, called, first_of
from firstfault.diff.runs import Run
from firstfault.diff.traces import Operation, Value
from firstfault.rules import words

_MOST_ROOTS = 64  # A cap on time. Each parameter's own initialisation is one.
_MOST_REACHED = 24  # Values between a mask and the attention that uses it.
_LONGEST_PATH = 6  # From the logits to the loss takes fewer.
_FROM_PYTHON = ("tensor", "as_tensor", "asarray", "new_tensor", "from_numpy")


def explain(case: Case) -> Cause | None:
    ways = (updating.other_passes, data.other_order, updating.other_weights_trained, _at_the_roots)
    cause = first_of(way(case) for way in ways)
    if cause is None or cause.kind not in ("operation", "setting"):
        return cause
    cause.text = words.sentences(cause.text, data.relation(case))
    # An argument or a branch may itself come from a draw.
    origins = [cause.operation.origin] if cause.operation else []
    return (origins and data.by_chance(case, origins, f"So {cause.text}")) or cause


def _roots(run: Run) -> list[Value]:
    """One value for each operation. One whose result also leads to a value that agrees is last."""
    lost = run.lost()
    numbers = {value.index for value in lost}
    found = [value for value in lost if numbers.isdisjoint(value.parents)]
    once = {value.maker or value: value for value in reversed(found)}
    return sorted(once.values(), key=lambda v: (_is_harmless(run, v), v.index))[:_MOST_ROOTS]


def _is_harmless(run: Run, value: Value) -> bool:
    """As a mask is, which another release spells in another way."""
    reached = [value]
    for each in reached:
        for result in (r for user in each.users for r in user.results if r not in reached):
            if result.requires_grad and result.sample and run.agrees(result):
                return True
            if not result.requires_grad and len(reached) < _MOST_REACHED:
                reached.append(result)
    return False


def _at_the_roots(case: Case) -> Cause | None:
    before, after = case.before, case.after
    theirs, ours = _roots(before), _roots(after)
    # The same call with another result is the plainest evidence, on whichever side it shows.
    for root in ours:
        if new := _computed_by(root):
            cause = _by_draws(case, new) or calls.explain(case, _twin(before, new, theirs), new)
            if cause:
                return cause
        elif not (root.parents or _is_harmless(after, root)):
            outside = (value for value in theirs if not _computed_by(value))
            return data.from_outside(case, next(outside, None), root)
    makers = [root.maker for root in theirs if root.maker]
    twins = ((old, _twin(after, old, ours)) for old in makers if old.operands)
    if (cause := first_of(calls.explain(case, *pair) for pair in twins)) or not ours:
        return cause
    # Labels and masks may be spelt in another way, so the path of the gradient counts first.
    old_path, new_path = _path(before), _path(after)
    if cause := steps.other_settings(case, old_path, new_path):
        return cause
    is_other_path = [op.key[0] for op in old_path] != [op.key[0] for op in new_path]
    first = min(ours, key=lambda v: (v.maker is None, v.requires_grad != is_other_path))
    if first.maker is None:
        return data.from_outside(case, next(iter(theirs), None), first)
    return steps.explain(case, makers, first.maker)


def _path(run: Run) -> list[Operation]:
    """The first few computations that differ, of those that a gradient flows through."""
    lost, found = dict.fromkeys(run.lost()), list[Operation]()
    value = next((v for v in lost if v.requires_grad and v.parents), None)
    while value and value.maker and len(found) < _LONGEST_PATH:
        if value.maker.name in ("backward", "step"):
            break
        found += [] if value.maker.only_moves else [value.maker]
        results = (result for user in value.users for result in user.results)
        value = next((r for r in results if r in lost and r.requires_grad), None)
    return found


def _computed_by(value: Value) -> Operation | None:
    return value.maker if value.maker and value.maker.name not in _FROM_PYTHON else None


def _twin(run: Run, theirs: Operation, roots: Sequence[Value]) -> Operation | None:
    if not theirs.operands:
        makers = (root.maker for root in roots if root.maker and not root.maker.operands)
        return next((op for op in makers if op.key == theirs.key), None)
    found = run.counterparts(theirs)
    if theirs.name == "backward" and theirs.weight is not None:
        weight = run.other.value(theirs.weight)
        passes = (op for op in run.operations if op.name == "backward" and op.weight is not None)
        own = (op for op in passes if op.count - run.count == theirs.count - run.other.count)
        found = [
            op
            for op in own
            if run.value(op.weight or 0) in run.like(weight)
            and op.operands[0] in run.like(theirs.operands[0])
        ]
    # Of several calls on one tensor, such as its slices, the one whose result the other run lacks.
    lost = [op for op in found if not all(map(run.agrees, op.results))]
    is_passed_on = not theirs.is_view and len(found) == 1
    return next(iter(lost or (found if is_passed_on else ())), None)


def _by_draws(case: Case, new: Operation) -> Cause | None:
    effect = f"So {called(case.after, new)} gets other random numbers."
    for generator, state in new.drew.items():
        own = (d for d in case.after.trace.draws if d.by and d.generator == generator)
        use = next((d for d in own if d.before == state and d.count == new.count), None)
        twins = case.before.counterparts(new) or [
            op for op in case.before.operations if not new.operands and op.key == new.key
        ]
        is_in_step = any(op.drew.get(generator) == state for op in twins)
        if is_in_step and new.operands:
            continue
        cause = draws.explain(case, generator, use, effect)
        # Where this call itself is the new draw, what it is says more than that it draws.
        line = case.after.trace.line(new.origin)
        is_itself = cause and cause.kind == "random" and cause.op == new.name
        if cause and is_itself and cause.places[0][0] == line and (new.operands or is_in_step):
            continue
        if cause:
            return cause
    return None
