"""Walk back from the differing weights to the first operation whose operands both runs have."""

from __future__ import annotations

import math
from collections.abc import Sequence

from firstfault.diff import data, draws, parting, updating
from firstfault.diff.causes import (
    Case,
    Cause,
    Place,
    at,
    both,
    called,
    earlier,
    first_of,
    gone,
    name_of,
    origins,
    places_of,
    shown,
)
from firstfault.diff.runs import Run
from firstfault.diff.traces import Operation, Value
from firstfault.rules import words

_MOST_ROOTS = 64  # A cap on time. Each parameter's own initialisation is one.
_MOST_STEPS = 24  # Operations that one edit puts in.
_FROM_PYTHON = ("tensor", "as_tensor", "asarray", "new_tensor", "from_numpy")


def explain(case: Case) -> Cause | None:
    steps = (data.other_order, updating.other_passes, updating.other_weights_trained, _at_the_roots)
    cause = first_of(step(case) for step in steps)
    if cause and cause.kind in ("operation", "setting") and (relation := data.relation(case)):
        cause.text += f" {relation}"
    return cause


def _roots(run: Run) -> list[Value]:
    """One value for each operation. One whose result also leads to a value that agrees is last."""
    lost = run.lost()
    numbers = {value.index for value in lost}
    found = [
        v for v in lost if (v.maker is None and not v.parents) or numbers.isdisjoint(v.parents)
    ]
    once = {value.maker or value: value for value in reversed(found)}
    return sorted(once.values(), key=lambda v: (_is_harmless(run, v), v.index))[:_MOST_ROOTS]


def _is_harmless(run: Run, value: Value) -> bool:
    """As a mask is, which another release spells in another way."""
    reached = [value]
    for each in reached:
        for result in (r for user in each.users for r in user.results if r not in reached):
            if result.requires_grad and result.sample and run.agrees(result):
                return True
            if not result.requires_grad and len(reached) < _MOST_STEPS:
                reached.append(result)
    return False


def _at_the_roots(case: Case) -> Cause | None:
    before, after = case.before, case.after
    theirs, ours = _roots(before), _roots(after)
    if not ours:
        return None
    # The same call with another result is the plainest evidence, on whichever side it shows.
    for root in ours:
        if root.maker is None or root.maker.name in _FROM_PYTHON:
            if not _is_harmless(after, root) and not root.parents:
                old = next((v for v in theirs if v.maker is None or not v.parents), None)
                return data.from_outside(case, old, root)
        elif cause := _by_draws(case, root.maker) or _of_twins(
            case, _twin(before, root.maker, theirs), root.maker
        ):
            return cause
    for maker in filter(None, (root.maker for root in theirs)):
        if maker.operands and (cause := _of_twins(case, maker, _twin(after, maker, ours))):
            return cause
    new = min(ours, key=lambda v: v.maker is None or v.maker.is_view)
    if new.maker is None:
        return data.from_outside(case, next(iter(theirs), None), new)
    return _other_operations(case, [root.maker for root in theirs if root.maker], new.maker)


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


def _of_twins(case: Case, old: Operation | None, new: Operation | None) -> Cause | None:
    if old is None or new is None:
        return None
    if new.name == "step":
        return updating.other_step(case, old, new)
    if new.name == "backward":
        if old.adds != new.adds:
            return updating.stale(case, old, new)
        return updating.other_gradient(case, new)
    if cause := _other_constants(case, old, new):
        return cause
    if old.generator != new.generator:
        effect = f"{called(case.after, new)} draws from a generator that is in another state."
        cause = data.in_statements(case, [new.origin], [old.origin], effect)
        if cause.kind == "data":
            cause.kind, cause.title = "random", "a random generator is in another state"
            cause.fix = "Seed it as before, and make the same draws from it."
        return cause
    return _other_result(case, old, new)


def _other_constants(case: Case, old: Operation, new: Operation) -> Cause | None:
    before, after = case.before, case.after
    module, their_module = new.module or {}, old.module or {}
    of_call = [
        parting.Change("call", name, old.constants.get(name), new.constants.get(name))
        for name in {**new.constants, **old.constants}
        if old.constants.get(name) != new.constants.get(name)
    ]
    if not of_call or (
        sorted(map(str, old.constants.values())) == sorted(map(str, new.constants.values()))
        and set(old.constants) != set(new.constants)
    ):
        return None
    of_module = parting.changed(
        "module", their_module.get("settings", {}), module.get("settings", {})
    )
    is_same_class = module.get("class") == their_module.get("class")
    named = [
        c
        for c in of_module
        if is_same_class and any(c.name == d.name or d.name.isdecimal() for d in of_call)
    ]
    change = next(iter(named), of_call[0])
    was, now = (text.replace("None", "not given") for text in both(change.before, change.after))
    name = f"`{change.name}`" if not change.name.isdecimal() else "the argument"
    own, their_own = origins(new), origins(old)
    is_default = bool(named) and module["defaults"].get(change.name, ...) == change.after
    text = f"{called(after, new)} has {name} {now}{', its default' * is_default}; "
    text += f"before it was {was}."
    title = f"`{module['class'] if named else name_of(new)}` has {name} {now}, not {was}"
    places, theirs = places_of(after, f"{name} is {now}", *own), earlier(before, their_own[0])
    fix = f"Set {name} as it was: {was}."
    if change.name == "training" and module:
        mode, switched = "training" if change.after else "evaluation", module.get("switched")
        call, other = ("train", "eval") if change.after else ("eval", "train")
        title = f"`{module['name'] or module['class']}` runs in {mode} mode"
        text += f" `.{call}()`{at(after, switched)} put it in {mode} mode." * bool(switched)
        their_switch = their_module.get("switched")
        text += f" Before, `.{other}()`{at(before, their_switch)} came later." * bool(their_switch)
        switches = places_of(after, f"{mode} mode is set here", switched)
        places = [*switches[:1], *gone(case, their_switch), *switches[1:], *places]
        theirs, fix = earlier(before, their_switch), f"Call `.{other}()` before this update."
    is_type = change.name == "dtype"
    return Cause("setting", title, text, fix, places, theirs, new, may_be_rounding=is_type)


def _other_result(case: Case, old: Operation, new: Operation) -> Cause | None:
    before, after = case.before, case.after
    pairs = zip(old.results, new.results, strict=False)
    was, now = next(((a, b) for a, b in pairs if a.checksum != b.checksum), (None, None))
    if was is None or now is None:
        return None
    places, theirs = (
        places_of(after, "computed here", *origins(new)),
        earlier(before, *origins(old)),
    )
    subject = called(after, new)
    if was.dtype != now.dtype or old.autocast != new.autocast:
        under = f" under autocast to {new.autocast}" * bool(new.autocast)
        text = f"{subject} gives {now.dtype}{under}; before it gave {was.dtype}."
        title, fix = f"the precision is {now.dtype}, not {was.dtype}", f"Compute in {was.dtype}."
        places[:0] = [(edit, "set here") for edit in after.edits_behind(new.origin)]
        return Cause("setting", title, text, fix, places, theirs, new, may_be_rounding=True)
    if was.shape != now.shape:
        text = f"{subject} makes a tensor of shape {now.shape}; before, its size was {was.shape}."
        title = f"`{name_of(new)}` makes a tensor of another shape"
        return Cause("setting", title, text, "Give it the earlier size.", places, theirs, new)
    if not new.operands or new.name == "getitem":  # What it was given is no tensor, and is long.
        effect = data.relation(case) or f"{subject} is given other values."
        return data.in_statements(case, [new.origin], [old.origin], effect)
    error = was.error(now)
    text = f"{subject} gets the same operands and arguments in both runs, and gives other bits"
    text += f" (relative error {error:.1g})." if 0 < error < math.inf else "."
    flags = [change for change in parting.changes(case.pair) if change.owner == "PyTorch"]
    text += "".join(
        f" PyTorch's `{c.name}` is {shown(c.after)}; it was {shown(c.before)}." for c in flags
    )
    for flag in flags:
        places[:0] = _setting_flag(after, flag.name)
    fix = "Run both with the same flags, threads and build."
    if not case.repeats:
        text += " So it does between two runs of one program: the kernel is not deterministic."
        fix = "Call `torch.use_deterministic_algorithms(True)`."
    title = f"`{name_of(new)}` gives other bits for the same operands"
    return Cause("kernel", title, text, fix, places, theirs, new, may_be_rounding=True)


def _setting_flag(run: Run, flag: str) -> list[Place]:
    word = flag.rpartition(".")[2].rpartition("_")[2]
    own = (s for s in run.trace.statements if word in (s.location.source or ""))
    return [(edit, "set here") for _, edit in run.edits(own)]


def _other_operations(case: Case, theirs: Sequence[Operation], new: Operation) -> Cause:
    before, after = case.before, case.after
    given = {value for operand in new.operands for value in before.like(operand)}
    sharing = [op for op in theirs if not given.isdisjoint(op.operands)]
    old = next(iter(sharing or [op for op in theirs if op.key[0] == new.key[0]] or theirs), None)
    if (
        old
        and old.key[0] == new.key[0]
        and not _leads_to(after, new, old)
        and not _leads_to(before, old, new)
    ):
        return _other_operands(case, old, new)
    ours_at = places_of(after, "new" if old is None else "computed here", *origins(new))
    if old and (steps := _leads_to(before, old, new)):
        return _missing(case, steps, new)
    if old is None or (steps := _leads_to(after, new, old)):
        steps = steps if old else [new]
        names = words.listed([*dict.fromkeys(map(name_of, steps))])
        text = f"{called(after, new)}{_constants(new)} is an extra step: the earlier program does not apply {names} "
        text += f"before {called(before, old)}." if old else "here."
        ours_at += [(after.trace.line(origins(op)[0]), "new too") for op in steps[1:]]
        if moved := _done_later(before, new):
            text += f" There it came after the update{at(before, moved.origin)}."
        title, fix = f"`{name_of(new)}` is an extra step", "Take it out, unless it is meant."
        theirs_at = earlier(before, *(origins(old) if old else ()))
        return Cause("operation", title, text, fix, ours_at, theirs_at, new, may_be_rounding=True)
    text = f"{called(after, new)}{_constants(new)} takes the place of {called(before, old)}{_constants(old)}."
    text += " Their operands are the same." * bool(sharing)
    title = f"`{name_of(new)}` takes the place of `{name_of(old)}`"
    fix = f"Use `{name_of(old)}` as before, unless the change is meant."
    theirs_at = earlier(before, *origins(old))
    return Cause("operation", title, text, fix, ours_at, theirs_at, new, may_be_rounding=True)


def _constants(operation: Operation) -> str:
    numbers = [v for v in operation.constants.values() if type(v) in (int, float)]
    is_short = 0 < len(operation.constants) <= 2 and numbers and operation.name != "step"
    return f", with {words.with_and([*map(shown, numbers)])}," if is_short else ""


def _leads_to(run: Run, start: Operation, theirs: Operation) -> list[Operation]:
    """The steps from this operation to one that is like the other run's, if that is near."""
    paths = [[start]]
    for path in paths:
        for user in (user for value in path[-1].results for user in value.users):
            if user.index >= len(run.operations):
                continue
            if _is_like(run, user, theirs):
                return path
            is_new = all(user is not known[-1] for known in paths)
            if is_new and len(paths) < _MOST_STEPS and user.name not in ("backward", "step"):
                paths.append([*path, user])
    return []


def _is_like(run: Run, own: Operation, theirs: Operation) -> bool:
    """The same call, but for one operand."""
    if own.key[0] != theirs.key[0] or (
        own.results[:1] and theirs.results[:1] and own.results[0].shape != theirs.results[0].shape
    ):
        return False
    if own.name == "backward":
        return True
    pairs = zip(own.operands, theirs.operands, strict=False)
    unlike = sum(value not in run.like(other) for value, other in pairs)
    return (
        unlike == 1
        and len(own.operands) == len(theirs.operands)
        and own.constants == theirs.constants
    )


def _done_later(run: Run, theirs: Operation) -> Operation | None:
    return next((op for op in run.later if op.key == theirs.key and op.operands), None)


def _missing(case: Case, steps: Sequence[Operation], new: Operation) -> Cause:
    before, after, old = case.before, case.after, steps[0]
    name, theirs = name_of(old), earlier(before, *origins(old))
    subject = f"the update{at(after, new.origin)}" if new.name == "step" else called(after, new)
    if late := _done_later(after, old):
        text = f"{called(after, late)} comes after {subject}, too late to have an effect on it. "
        text += f"Before, it came first{at(before, old.origin)}: the order is swapped."
        places = [
            (after.trace.line(late.origin), "too late"),
            *places_of(after, "here", new.origin),
        ]
        title, fix = f"`{name}` comes too late", f"Call `{name}` before {subject}."
        return Cause("operation", title, text, fix, places, theirs, late)
    names = words.listed([*dict.fromkeys(map(name_of, steps))])
    text = f"Before, {called(before, old)}{_constants(old)} came before {subject}. "
    text += f"Now {names} is missing: it is no longer applied to that operand."
    places = places_of(after, f"no `{name}` before this", *origins(new))
    makers = [v.maker for operand in old.operands[:1] for v in after.like(operand)[-1:] if v.maker]
    places[1:1] = [
        *gone(case, origins(old)[0]),
        *((after.trace.line(origins(op)[0]), "made here") for op in makers),
    ]
    fix = f"Apply `{name}` again, unless it was taken out on purpose."
    return Cause(
        "operation",
        f"`{name}` is missing",
        text,
        fix,
        places,
        theirs,
        op=name,
        may_be_rounding=True,
    )


def _other_operands(case: Case, old: Operation, new: Operation) -> Cause:
    before, after = case.before, case.after
    places, theirs = (
        places_of(after, "given other operands", *origins(new)),
        earlier(before, *origins(old)),
    )
    pairs = [
        (a, b) for a, b in zip(old.operands, new.operands, strict=False) if a not in before.like(b)
    ]
    subject = called(after, new)
    if sorted(old.key[1:], key=str) == sorted(new.key[1:], key=str):
        text = f"{subject} gets the same operands in another order: they are swapped."
    elif pairs:
        was, now = pairs[0]
        text = f"{subject} gets {_source(after, now)}; before, it got {_source(before, was)}."
        places[1:1] = [(after.trace.line(now.maker.origin), "made here")] if now.maker else []
    else:
        text = f"{subject} gets {words.count(len(new.operands), 'tensor')}; before, it got {len(old.operands)}."
    if new.name == "step":
        places = places_of(after, "the optimizer", after.update["made"]) + places
        text += " The optimizer's state is not what it was." * (old.key[:3] == new.key[:3])
    title = f"`{name_of(new)}` gets other operands"
    return Cause("operation", title, text, "Give it the operands that it had.", places, theirs, new)


def _source(run: Run, value: Value) -> str:
    return f"the result of {called(run, value.maker)}" if value.maker else f"a tensor {value.form}"
