"""Differences in the backward pass and in the update: what is trained, how often, and how."""

from __future__ import annotations

import ast
import itertools
import math
from collections import Counter
from typing import Any

from firstfault.diff import parting
from firstfault.diff.causes import (
    BEFORE,
    EDITED,
    Case,
    Cause,
    Place,
    at,
    both,
    called,
    earlier,
    gone,
    name_of,
    origins,
    places_of,
)
from firstfault.diff.parting import Change
from firstfault.diff.runs import Run
from firstfault.diff.traces import Operation, Origin, Statement, Value
from firstfault.findings import Location
from firstfault.rules import words
from firstfault.training.diffing.units import head_of

_STEPS = ("step", "backward")


def other_passes(case: Case) -> Cause | None:
    """Another number of backward passes goes into the update."""
    last = case.pairs[-2] if len(case.pairs) > 1 else None
    rows = zip(case.pair[:2], last[:2] if last else (None, None), strict=True)
    was, now = ((row.passes or 0) - (past.passes or 0 if past else 0) for row, past in rows)
    runs = case.before, case.after
    theirs, ours = (
        {id(op.operands[0]) for op in _passes(run) if _is_used(run, op)} for run in runs
    )
    if was == now or len(theirs) == len(ours):
        return None
    origin, counted = case.after.update.get("origin"), words.count(now, "backward pass")
    counted = counted.replace("passs", "passes")
    text = f"The update{at(case.after, origin)} follows {counted}; before, it followed {was}. "
    text += "So another number of batches is accumulated."
    fix = f"Call the optimizer after every {was} again."
    places = places_of(case.after, "updated here", origin)
    theirs_at = earlier(case.before, case.before.update.get("origin"))
    return Cause("update", f"an update follows {counted}, not {was}", text, fix, places, theirs_at)


def _passes(run: Run) -> list[Operation]:
    return [op for op in run.operations if op.name == "backward" and op.count == run.count]


def _is_used(run: Run, operation: Operation) -> bool:
    weights = {run.value(w.get("before", w["after"])).checksum for w in run.update["weights"]}
    return operation.weight is not None and run.value(operation.weight).checksum in weights


def other_weights_trained(case: Case) -> Cause | None:
    """Both start this update from the same weights, and one leaves some of them alone."""
    before, after = case.before, case.after
    if case.pair.differs("loss"):
        return None
    for trains, rests in ((before, after), (after, before)):
        moved = Counter(_start(rests, w) for w in rests.update["weights"] if w["has_grad"])
        if moved.total() == sum(weight["has_grad"] for weight in trains.update["weights"]):
            continue  # As many are trained, so the values have changed, and not the set.
        alone = []
        for weight in (w for w in trains.update["weights"] if w["has_grad"] and "before" in w):
            moved[start := _start(trains, weight)] -= 1
            if moved[start] < 0 and start != trains.value(weight["after"]).checksum:
                alone.append(weight)
        # The other run has these weights too, so its model is no other.
        if alone and all(trains.agrees(trains.value(weight["before"])) for weight in alone):
            return _left_alone(case, trains, rests, alone)
    return None


def _start(run: Run, weight: dict[str, Any]) -> int | None:
    return run.value(weight["before"]).checksum if "before" in weight else None


def _left_alone(case: Case, trains: Run, rests: Run, alone: list[dict[str, Any]]) -> Cause:
    before, after = case.before, case.after
    names = words.some([weight["name"] or "a parameter" for weight in alone])
    starts = {_start(trains, weight) for weight in alone}
    held = [w for w in rests.update["weights"] if _start(rests, w) in starts and not w["has_grad"]]
    is_now, many = rests is after, len(alone) > 1
    title = f"{names} {('is', 'are')[many]} {'no longer' if is_now else 'now'} trained"
    setters = [
        op
        for op in rests.operations
        if op.name.startswith("requires_grad") and op.operands and op.operands[0].checksum in starts
    ]
    used = [op for n in starts for v in rests.trace.by_checksum[n or 0] for op in v.users]
    is_set_off = bool(setters) and False in setters[-1].constants.values()
    is_frozen = not all(w["requires_grad"] for w in held) if held else is_set_off
    if held and not is_frozen and (cause := other_gradient(case, None)):
        cause.text += f" So {title}."
        return cause
    if is_frozen:
        why, origin = "frozen: `requires_grad` is False", setters[-1].origin if setters else None
    elif held:
        why, origin = "left without a gradient", used[-1].origin if used else None
    else:
        why, origin = "not among the optimizer's parameters", rests.update["made"]
    tense, verb = ("Now", ("is", "are")[many]) if is_now else ("Before", ("was", "were")[many])
    text = f"{tense}, {names} {verb} {why}{at(rests, origin)}. "
    text += "Before, this update moved it." if is_now else "Now this update moves it."
    made = after.update["made"]
    if is_now:
        places = places_of(after, why.partition(":")[0], origin, made)
        added = _calling(before, "add_param_group")[-1:] if not held else []
        thawed = [(after.trace.line(op.origin), "`requires_grad` is set here") for op in setters]
        places[1:1] = [*thawed[-1:], *gone(case, *(one.origin for one in added))]
        theirs = earlier(before, before.update["made"])
    else:
        places = [*gone(case, origin), *places_of(after, "the optimizer", made)]
        theirs = earlier(before, origin)
    fix = "Train the same parameters as before."
    return Cause("update", title, text, fix, places + _mentioning(after, "requires_grad"), theirs)


def other_step(case: Case, old: Operation, new: Operation) -> Cause:
    """From the same weight, gradient and state."""
    before, after = case.before, case.after
    made, kind = after.update["made"], new.constants["class"]
    theirs = earlier(before, before.update["made"])
    changes = parting.changed("optimizer", old.constants, new.constants)
    if not (change := next(iter(sorted(changes, key=lambda c: not c.is_numeric)), None)):
        text = f"`{kind}`{at(after, made)} has the same settings, weights, gradients and state in "
        text += "both runs, and leaves other weights."
        places = places_of(after, "updated here", new.origin, made)
        title, fix = f"`{kind}` computes another update", "Use the same build of the optimizer."
        return Cause("kernel", title, text, fix, places, theirs, op=kind, may_be_rounding=True)
    name, (was, now) = change.name, both(change.before, change.after)
    if name == "class":
        text = f"The optimizer{at(after, made)} is {now}; before it was {was}."
        text += "".join(f" Its `{c.name}` is {c.after}, and was {c.before}." for c in changes[1:3])
        decay = new.constants.get("weight_decay")
        text += f" They apply `weight_decay` {decay} differently." * bool(decay and not changes[1:])
        places = places_of(after, "made here", made)
        title = f"the optimizer is {now}, not {was}"
        return Cause("setting", title, text, f"Use {was} again.", places, theirs, op=kind)
    is_initial = old.constants.get("initial_lr") != new.constants.get("initial_lr")
    has_schedules = all("initial_lr" in op.constants for op in (old, new))
    is_scheduled = name == "lr" and not (is_initial and has_schedules)
    if is_scheduled and (cause := _other_schedule(case, change)):
        return cause
    is_default = after.update["defaults"].get(name, ...) == change.after
    text = f"`{kind}`{at(after, made)} has `{name}` {now}{', its default' * is_default}; "
    text += f"before it was {was}."
    text += "".join(f" `{c.name}` is {c.after}, and was {c.before}." for c in changes[1:3])
    places = places_of(after, f"`{name}` is {now}", made)
    settings = _mentioning(after, name)
    if not is_default and (_was_alike(case, name) or not after.edits_behind(made)):
        places = settings + places
    return Cause(
        "setting",
        f"`{kind}` has `{name}` {now}, not {was}",
        text,
        f"Set `{name}` to {was} again.",
        places + settings,
        theirs + [(line, BEFORE) for line, _ in _mentioning(before, name)],
        op=kind,
        may_be_rounding=not change.is_numeric,
    )


def _was_alike(case: Case, name: str) -> bool:
    """At the first update. Then something has set it since."""
    first = case.pairs[0]
    return len(case.pairs) > 1 and all(change.name != name for change in parting.changes(first))


def _mentioning(run: Run, name: str) -> list[Place]:
    """The edits behind the statements that name a setting."""

    def names_it(statement: Statement) -> bool:
        node = run.program.node_of(statement)
        fields = ("arg", "attr", "value")
        return bool(node) and any(
            getattr(part, field, None) == name for part in head_of(node) for field in fields
        )

    latest = {(one.file, one.line): one for one in run.trace.statements}
    own = [s for s in latest.values() if names_it(s) and not _is_call(run, s, "print")]
    return [(edit, EDITED) for _, edit in run.edits(run.upstream(own))]


def _is_call(run: Run, statement: Statement, name: str) -> bool:
    is_alone = isinstance(run.program.node_of(statement), ast.Expr)
    return is_alone and name in run.program.calls_in(statement)


def _other_schedule(case: Case, rate: Change) -> Cause | None:
    before, after = case.before, case.after
    if not (before.update["schedulers"] or after.update["schedulers"]):
        return None
    was, now = both(rate.before, rate.after)
    text = f"The learning rate (`lr`) is {now} at this update; before it was {was}."
    title = f"the schedule gives a learning rate of {now}, not {was}"
    changes = [c for c in parting.changes(case.pair) if c.owner.startswith("scheduler")]
    change = min(changes, key=lambda c: c.name in ("last_epoch", "best"), default=None)
    number = int(change.owner.split()[1]) if change else 0
    theirs, ours = ((run.update["schedulers"][number:] or [{}])[0] for run in (before, after))
    made, stepped = ours.get("made"), ours.get("stepped")
    kind = (case.pair.after.settings or {}).get(f"scheduler {number}", {}).get("class")
    places = places_of(after, "the scheduler", made, stepped)
    earlier_at = earlier(before, theirs.get("made"))
    fix = "Give the scheduler the settings and the metric that it had."
    if change and change.name == "last_epoch":
        text += f" The scheduler `{kind}` has been stepped {words.count(change.after, 'time')}, "
        text += f"last{at(after, stepped)}; before, {words.count(change.before, 'time')}."
        places = places_of(after, "last stepped here", stepped, made)
        places[1:1] = gone(case, theirs.get("stepped")) if change.after < change.before else []
        places += [(after.trace.line(after.update["origin"]), "updated here")]
        earlier_at = earlier(before, theirs.get("stepped"))
        fix = "Call `step` on the scheduler as often as before, and at the same point."
    elif change:
        old, new = both(change.before, change.after)
        subject = "The scheduler" if change.name == "class" else f"`{change.name}` of `{kind}`"
        text += f" {subject}{at(after, made)} is {new}; before it was {old}."
        places += gone(case, theirs.get("made"), theirs.get("stepped")) if not ours else []
    else:
        text += f" `{kind}`{at(after, made)} has the same numbers as settings, and as many steps."
        places[1:1] = _mentioning(after, "lr")
    return Cause("setting", title, text, fix, places, earlier_at, op=kind)


def stale(case: Case) -> Cause | None:
    """The gradient that the update uses is the sum of more passes, or of fewer."""
    before, after = case.before, case.after
    theirs, ours = _summed(before), _summed(after)
    if len(theirs) == len(ours) or not (theirs and ours):
        return None
    is_more = len(ours) > len(theirs)
    run, first = (before, theirs[-1]) if is_more else (after, ours[-1])
    clearing, last = _clearing(run, first.origin), ours[0].origin
    passes, earlier_at = places_of(after, "backward", last), earlier(before, theirs[0].origin)
    if is_more:
        title = "gradients accumulate: those of an earlier pass were not cleared"
        text = f"`backward`{at(after, last)} adds to the gradients of an earlier pass"
        text += f"{at(after, ours[len(theirs)].origin)}. "
        text += f"Before, `zero_grad`{at(before, clearing)} had cleared them." * bool(clearing)
        moved = [(line, "cleared here now") for line in _same_text(case, clearing)]
        places = [*passes[:1], *moved, *gone(case, clearing), *passes[1:]]
        places.append((after.trace.line(after.update.get("origin")), "updated here"))
        earlier_at[:0] = earlier(before, clearing)
    else:
        title = "gradients no longer accumulate"
        text = f"`zero_grad`{at(after, clearing)} clears the gradients before `backward`"
        text += f"{at(after, first.origin)}. Before, that pass added to those of an earlier one."
        places = [(after.trace.line(clearing), "cleared here"), *passes]
    fix = "Call `zero_grad` where the earlier program does."
    return Cause("gradient", title, text, fix, places, earlier_at, op="zero_grad")


def _summed(run: Run) -> list[Operation]:
    """The passes whose sum one of the update's gradients is, the last first."""
    value, found = next((g for g in run.gradients() if not run.agrees(g)), None), []
    value = value or next(iter(run.gradients()), None)
    while value and (maker := value.maker):
        if maker.name == "backward":
            found.append(maker)
            value = maker.operands[-1] if maker.adds else None
        else:  # Clipped, or the like.
            value = next((v for v in maker.operands if v.shape == value.shape), None)
    return found


def _calling(run: Run, name: str) -> list[Statement]:
    calls_it = (
        any(c.endswith(name) for c in run.program.calls_in(s)) for s in run.trace.statements
    )
    return list(itertools.compress(run.trace.statements, calls_it))


def _clearing(run: Run, backward: Origin) -> Origin | None:
    """The last before this pass."""
    own = [s for s in _calling(run, "zero_grad") if s.index <= (backward["statement"] or math.inf)]
    return own[-1].origin if own else None


def _same_text(case: Case, theirs: Origin | None) -> list[Location]:
    statement = case.before.trace.statement_of(theirs)
    calls = case.before.program.calls_in(statement)
    own = _calling(case.after, "zero_grad")
    alike = [s for s in own if set(case.after.program.calls_in(s)) & set(calls)] or own
    return [one.location for one in alike[-1:]]


def other_state(case: Case, old: Operation, new: Operation) -> Cause:
    """Of the optimizer, with the same weight and gradient."""
    before, after, kind = case.before, case.after, new.constants["class"]
    made, loads = after.update["made"], [s.origin for s in _calling(before, "load_state_dict")][-1:]
    text = f"`{kind}`{at(after, made)} gets the same weights and gradients, and has another state."
    fix = "Keep the optimizer's state as the earlier program does."
    if len(new.operands) < len(old.operands):
        text += " It has none yet, as a new optimizer has: its momentum is reset."
        fix = "Keep one optimizer, or restore its state with `load_state_dict`."
    places = [*places_of(after, "made here", made)[:2], *gone(case, *loads)]
    title, theirs = f"`{kind}` has another state", earlier(before, *loads, before.update["made"])
    return Cause("update", title, text, fix, places, theirs, op=kind)


def other_gradient(case: Case, backward: Operation | None) -> Cause | None:
    """The same forward pass. Find the last value of it whose gradient differs."""
    before, after = case.before, case.after
    lag = after.count - backward.count if backward else 0
    found = [pair for run in (after, before) if (pair := _last_astray(run, run.count - lag))]
    if backward and backward.weight is not None:
        found.append((after, after.value(backward.weight)))
    causes = [cause for run, value in found if (cause := _at_value(case, run, value, lag))]
    return min(causes, key=lambda cause: cause.may_be_rounding, default=None)


def _last_astray(run: Run, count: int) -> tuple[Run, Value] | None:
    for value in reversed(run.trace.values):
        if value.gradient and value.count == count and (alike := run.other.like(value)):
            errors = (other.gradient.error(value.gradient) for other in alike if other.gradient)
            if all(error > run.tolerance for error in errors):
                return run, value
    return None


def _at_value(case: Case, run: Run, value: Value, lag: int) -> Cause | None:
    before, after = case.before, case.after
    same = {run: run.trace.by_checksum[value.checksum], run.other: run.other.like(value)}
    near = {
        side: sorted(
            {op for v in same[side] for op in (v.maker, *v.users) if op}, key=lambda op: -op.index
        )
        for side in (before, after)
    }
    theirs, ours = (
        [op for op in near[side] if op.count == side.count - lag and op.name not in _STEPS]
        for side in (before, after)
    )
    new, old = (
        next((op for op in own if _flow(op) not in map(_flow, others) and _cuts(op)), None)
        for own, others in ((ours, theirs), (theirs, ours))
    )
    if new:
        how = "runs without gradients (`no_grad`)" if not new.has_grad else "cuts the graph"
        text = f"The forward pass gives the same values, but {called(after, new)} {how}, so no "
        text += "gradient flows back through it. Before, one did."
        places = places_of(after, "no gradient flows back", new.origin, *origins(new))
        title, fix = f"`{name_of(new)}` stops the gradient", "Let the gradient flow as before."
        was = earlier(before, *(op.origin for op in theirs[:1]))
        return Cause("gradient", title, text, fix, places, was, new)
    user = next((op for op in reversed(ours) if not set(same[after]).isdisjoint(op.operands)), None)
    if user is None:
        return None
    places = places_of(after, "the gradient differs here", user.origin, *origins(user))
    if old:
        text = f"The forward pass gives the same values, but before, {called(before, old)} stopped "
        text += "the gradient (as `detach` and `no_grad` do). Now it flows back."
        title, fix = "a gradient flows where it was stopped", "Stop it again, as before."
        places[1:1] = gone(case, old.origin)
        return Cause("gradient", title, text, fix, places, earlier(before, old.origin), user)
    text = f"The forward pass gives the same values. In the backward pass, {called(after, user)} "
    text += f"is the first to hand another gradient to its operand {value.form}."
    hooks = (s for s in after.trace.statements if _is_of_backward(after, s))
    places[:0] = [(edit, EDITED) for _, edit in after.edits(hooks)]
    title = f"the gradient through `{name_of(user)}` differs"
    fix = "Compare the hooks and the custom `backward` functions of the two programs."
    return Cause("gradient", title, text, fix, places, [], user, may_be_rounding=True)


def _flow(operation: Operation) -> tuple[object, ...]:
    return operation.key[0], _cuts(operation)


def _cuts(operation: Operation) -> bool:
    has_input = any(value.requires_grad for value in operation.operands)
    results = [value for value in operation.results if value.sample]
    is_cut = bool(results) and not any(value.requires_grad for value in results)
    return is_cut and (has_input or not operation.has_grad or operation.name == "data")


def _is_of_backward(run: Run, statement: Statement) -> bool:
    calls = run.program.calls_in(statement)
    return run.program.function_of(statement) == "backward" or any("hook" in c for c in calls)
