"""From the same values, the two runs go on with other operations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from firstfault.diff import calls, updating
from firstfault.diff.causes import (
    Case,
    Cause,
    at,
    called,
    earlier,
    gone,
    name_of,
    origins,
    places_of,
    shown,
)
from firstfault.diff.runs import Run
from firstfault.diff.traces import Operation, Value
from firstfault.rules import words

_MOST_STEPS = 24  # Operations that one edit puts in.


def explain(case: Case, theirs: Sequence[Operation], new: Operation) -> Cause:
    """`theirs` are the earlier run's first operations whose results the later one lacks."""
    before, after = case.before, case.after
    given = {value for operand in new.operands for value in before.like(operand)}
    near = [*theirs, *_in_its_turn(case, new)]
    sharing = [op for op in near if not given.isdisjoint(op.operands)]
    old = next(iter(sharing or [op for op in theirs if op.key[0] == new.key[0]] or theirs), None)
    if old is None:
        return _extra(case, [new], None)
    if steps := _leads_to(before, old, new):
        return _missing(case, steps, new)
    if steps := _leads_to(after, new, old):
        return _extra(case, steps, old)
    if old.key[0] == new.key[0]:
        return _other_operands(case, old, new)
    text = (
        f"{_with_numbers(after, new)} takes the place of {_with_numbers(before, old).rstrip(',')}."
    )
    return Cause(
        "operation",
        f"`{name_of(new)}` takes the place of `{name_of(old)}`",
        text + " They have an operand in common." * bool(sharing),
        f"Use `{name_of(old)}` as before, unless the change is meant.",
        places_of(after, "computed here", *origins(new)),
        earlier(before, *origins(old)),
        new,
        may_be_rounding=True,
    )


def _in_its_turn(case: Case, new: Operation) -> list[Operation]:
    """The earlier run's call at the same point. Its result may be one that both runs have."""
    lag = case.after.count - new.count
    theirs, ours = (
        [op for op in run.operations if op.key[0] == new.key[0] and op.count == run.count - lag]
        for run in (case.before, case.after)
    )
    return [theirs[ours.index(new)]] if len(theirs) == len(ours) else []


def other_settings(
    case: Case, theirs: Sequence[Operation], ours: Sequence[Operation]
) -> Cause | None:
    """One function with other arguments, on the same values in another arrangement."""
    if not (theirs and ours and theirs[0].key[0] == ours[0].key[0]):
        return None
    cause = calls.other_constants(case, theirs[0], ours[0])
    was, now = ([(op.key[0], op.constants) for op in path[1:3]] for path in (theirs, ours))
    if cause and was != now:
        sides = (case.after, ours, "Now its result goes"), (case.before, theirs, "Before, it went")
        for run, path, start in sides:
            later = [_with_numbers(run, op).rstrip(",") for op in path[1:3]]
            cause.text += f" {start} on to {words.with_and(later) or 'the backward pass'}."
    return cause


def _with_numbers(run: Run, operation: Operation) -> str:
    given = operation.constants
    numbers = [shown(value) for value in given.values() if type(value) in (int, float)]
    is_short = len(given) <= 2 and numbers
    return called(run, operation) + (f", with {words.with_and(numbers)}," if is_short else "")


def _leads_to(run: Run, start: Operation, theirs: Operation) -> list[Operation]:
    """The steps from this operation to one that is like the other run's, if that is near."""
    paths = [[start]]
    for path in paths:
        users = (user for value in path[-1].results for user in value.users)
        for user in (user for user in users if user.index < len(run.operations)):
            if _is_like(run, user, theirs):
                return path
            is_new = all(user is not known[-1] for known in paths)
            if is_new and len(paths) < _MOST_STEPS and user.name not in ("backward", "step"):
                paths.append([*path, user])
    return []


def _is_like(run: Run, own: Operation, theirs: Operation) -> bool:
    """The same call, but for one operand."""
    if own.key[0] != theirs.key[0] or own.name == "backward":
        return own.key[0] == theirs.key[0]
    shapes = [[value.shape for value in op.results[:1]] for op in (own, theirs)]
    if shapes[0] != shapes[1] or len(own.operands) != len(theirs.operands):
        return False
    pairs = zip(own.operands, theirs.operands, strict=True)
    unlike = sum(value not in run.like(other) for value, other in pairs)
    return unlike == 1 and own.constants == theirs.constants


def _done_later(run: Run, theirs: Operation) -> Operation | None:
    return next((op for op in run.later if op.key == theirs.key and op.operands), None)


def _subject(run: Run, operation: Operation) -> str:
    is_update = operation.name == "step"
    return f"the update{at(run, operation.origin)}" if is_update else called(run, operation)


def _extra(case: Case, steps: Sequence[Operation], old: Operation | None) -> Cause:
    before, after = case.before, case.after
    new = next((op for op in steps if not op.only_moves), steps[0])
    names = words.listed([*dict.fromkeys(map(name_of, steps))])
    text = f"{_with_numbers(after, new)} is an extra step: the earlier program does not apply "
    text += f"{names} before {_subject(before, old)}." if old else f"{names} here."
    if moved := _done_later(before, new):
        text += f" There it came after the update{at(before, moved.origin)}."
    places = places_of(after, "extra", *origins(new))
    places[1:1] = [(after.trace.line(origins(op)[0]), "extra too") for op in steps]
    title, fix = f"`{name_of(new)}` is an extra step", "Take it out, unless it is meant."
    if new.function not in (None, "forward"):
        title = f"`{new.function}` takes an extra step"
        fix = "This call is a library's: look for the setting or the release that turns it on."
    theirs = earlier(before, *(origins(old) if old else ()))
    return Cause("operation", title, text, fix, places, theirs, new, may_be_rounding=True)


def _missing(case: Case, steps: Sequence[Operation], new: Operation) -> Cause:
    before, after = case.before, case.after
    old = next((op for op in steps if not op.only_moves), steps[0])
    name, theirs, subject = name_of(old), earlier(before, *origins(old)), _subject(after, new)
    places = places_of(after, f"no `{name}` before this", *origins(new))
    if late := _done_later(after, old):
        text = f"{called(after, late)} comes after {subject}, too late to have an effect on it. "
        text += f"Before, it came first{at(before, old.origin)}: the order is swapped."
        places.insert(0, (after.trace.line(late.origin), "too late"))
        title, fix = f"`{name}` comes too late", f"Call `{name}` before {subject}."
        return Cause("operation", title, text, fix, places, theirs, late)
    names = words.listed([*dict.fromkeys(map(name_of, steps))])
    text = f"{subject} no longer gets its operand through {names}. That step is missing: before, "
    text += f"{_with_numbers(before, old)} came first."
    makers = [v.maker for given in steps[0].operands[:1] for v in after.like(given)[-1:] if v.maker]
    made = [(after.trace.line(origins(op)[0]), "the operand is made here") for op in makers]
    places[1:1] = [*gone(case, origins(old)[0]), *made]
    title, fix = f"`{name}` is missing", f"Apply `{name}` again, unless it was meant to go."
    return Cause("operation", title, text, fix, places, theirs, op=name, may_be_rounding=True)


def _other_operands(case: Case, old: Operation, new: Operation) -> Cause:
    before, after, fix = case.before, case.after, "Pass them as the earlier program does."
    if new.name == "step" and old.key[:3] == new.key[:3]:
        return updating.other_state(case, old, new)
    places, subject = places_of(after, "given other operands", *origins(new)), _subject(after, new)
    pairs = zip(old.operands, new.operands, strict=False)
    was, now = next(((a, b) for a, b in pairs if a not in before.like(b)), (None, None))
    if Counter(old.key) == Counter(new.key):
        text = f"{subject} gets the same operands in another order: they are swapped."
    elif was and now:
        text = f"{subject} gets {_source(after, now)}; before, it got {_source(before, was)}."
        places[1:1] = [(after.trace.line(now.maker.origin), "made here")] if now.maker else []
        fix = f"Let it have {_source(before, was)} again, as in the earlier program."
        places[1:1] = gone(case, was.maker.origin) if was.maker else []
    else:
        text = f"{subject} gets {words.count(len(new.operands), 'tensor')}; "
        text += f"before, it got {len(old.operands)}."
    title = f"`{name_of(new)}` gets other operands"
    return Cause("operation", title, text, fix, places, earlier(before, *origins(old)), new)


def _source(run: Run, value: Value) -> str:
    return f"the result of {called(run, value.maker)}" if value.maker else f"a tensor {value.form}"
