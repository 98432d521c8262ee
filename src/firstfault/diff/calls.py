"""Both runs make one call on the same operands, and get other results."""

from __future__ import annotations

import math

from firstfault.diff import data, parting, updating
from firstfault.diff.causes import (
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
    shown,
)
from firstfault.diff.parting import Change
from firstfault.diff.runs import Run
from firstfault.diff.traces import Operation
from firstfault.rules import words


def explain(case: Case, old: Operation | None, new: Operation | None) -> Cause | None:
    if old is None or new is None:
        return None
    if new.name == "step":
        return updating.other_step(case, old, new)
    if new.name == "backward":
        return updating.stale(case) or updating.other_gradient(case, new)
    if cause := other_constants(case, old, new):
        return cause
    if old.generator == new.generator:
        return _other_result(case, old, new)
    effect = f"{called(case.after, new)} draws from a generator that is in another state."
    cause = data.in_statements(case, [new.origin], [old.origin], effect)
    if cause.kind == "data":
        cause.kind, cause.title = "random", "a random generator is in another state"
        cause.fix = "Seed it as before, and make the same draws from it."
    return cause


def _constants_changed(old: Operation, new: Operation) -> list[Change]:
    theirs, ours = old.constants, new.constants
    if set(theirs) != set(ours) and sorted(map(str, theirs.values())) == sorted(
        map(str, ours.values())
    ):
        return []  # By keyword in one program, and by position in the other.
    names = (name for name in {**ours, **theirs} if theirs.get(name) != ours.get(name))
    found = [Change("call", name, theirs.get(name), ours.get(name)) for name in names]
    # A 0 or False that one of them leaves out is likely the default.
    return [c for c in found if c.before or c.after] or found


def other_constants(case: Case, old: Operation, new: Operation) -> Cause | None:
    if not (of_call := _constants_changed(old, new)):
        return None
    module, their_module, of_module = new.module or {}, old.module or {}, []
    if module and module["class"] == their_module.get("class"):
        # A function written in C gets its arguments by position; the layer knows their names.
        names = {change.name for change in of_call}
        changes = parting.changed("module", their_module["settings"], module["settings"])
        of_module = [c for c in changes if c.name in names or any(map(str.isdecimal, names))]
    change = (of_module or of_call)[0]
    was, now = (text.replace("None", "left out") for text in both(change.before, change.after))
    name = "the argument" if change.name.isdecimal() else f"`{change.name}`"
    is_default = bool(of_module) and module["defaults"].get(change.name, ...) == change.after
    text = f"{called(case.after, new)} has {name} {now}{', its default' * is_default}; "
    others = (c for c in (of_module or of_call)[1:3] if not c.name.isdecimal())
    more = [f"`{c.name}` is {shown(c.after)}, and was {shown(c.before)}." for c in others]
    cause = Cause(
        "setting",
        f"`{module['class'] if of_module else name_of(new)}` has {name} {now}, not {was}",
        words.sentences(f"{text}before it was {was}.", *more),
        f"Set {name} as it was: {was}.",
        places_of(case.after, f"{name} is {now}", *origins(new)),
        earlier(case.before, *origins(old)),
        new,
        may_be_rounding=change.name == "dtype",
    )
    if change.name == "training" and any(c.name == "training" for c in of_module):
        _add_mode(case, cause, old, new)
    return cause


def _add_mode(case: Case, cause: Cause, old: Operation, new: Operation) -> None:
    assert old.module and new.module
    is_training = new.module["settings"]["training"]
    mode, call, other = (
        ("training", "train", "eval") if is_training else ("evaluation", "eval", "train")
    )
    ours, theirs = new.module["switched"], old.module["switched"]
    cause.title = f"`{new.module['class']}` runs in {mode} mode"
    cause.text += f" `.{call}()`{at(case.after, ours)} put it in {mode} mode." * bool(ours)
    cause.text += f" Before, `.{other}()`{at(case.before, theirs)} came last." * bool(theirs)
    switches = places_of(case.after, f"{mode} mode is set here", ours)
    cause.places[:0] = [*switches[:1], *gone(case, theirs), *switches[1:]]
    cause.earlier[:0] = earlier(case.before, theirs)
    cause.fix = f"Call `.{other}()` before this update."


def _other_result(case: Case, old: Operation, new: Operation) -> Cause | None:
    pairs = zip(old.results, new.results, strict=False)
    was, now = next(((a, b) for a, b in pairs if a.checksum != b.checksum), (None, None))
    if was is None or now is None:
        return None
    subject, places = called(case.after, new), places_of(case.after, "computed here", *origins(new))
    theirs = earlier(case.before, *origins(old))
    if was.dtype != now.dtype or old.autocast != new.autocast:
        under = f" under autocast to {new.autocast}" * bool(new.autocast)
        text = f"{subject} gives {now.dtype}{under}; before it gave {was.dtype}."
        title, fix = f"the precision is {now.dtype}, not {was.dtype}", f"Compute in {was.dtype}."
        places[:0] = [(edit, "set here") for edit in case.after.edits_behind(new.origin)]
        return Cause("setting", title, text, fix, places, theirs, new, may_be_rounding=True)
    if was.shape != now.shape:
        text = f"{subject} makes a tensor of shape {now.shape}; before, its size was {was.shape}."
        title = f"`{name_of(new)}` makes a tensor of another shape"
        return Cause("setting", title, text, "Give it the earlier size.", places, theirs, new)
    if new.has_data or not new.operands:
        effect = data.relation(case) or f"{subject} is given other values."
        return data.in_statements(case, [new.origin], [old.origin], effect)
    error, fix = was.error(now), "Run both with the same flags, threads and build."
    text = f"{subject} gets the same operands and arguments in both runs, and gives other bits"
    text += f" (relative error {error:.1g})." if 0 < error < math.inf else "."
    for flag in (change for change in parting.changes(case.pair) if change.owner == "PyTorch"):
        text += f" PyTorch's `{flag.name}` is {shown(flag.after)}; it was {shown(flag.before)}."
        places[:0] = _setting_flag(case.after, flag.name)
    if not case.repeats:
        text += " So it does between two runs of one program: the kernel is not deterministic."
        fix = "Call `torch.use_deterministic_algorithms(True)`."
    title = f"`{name_of(new)}` gives other bits for the same operands"
    return Cause("kernel", title, text, fix, places, theirs, new, may_be_rounding=True)


def _setting_flag(run: Run, flag: str) -> list[Place]:
    word = flag.rpartition(".")[2].rpartition("_")[2]
    own = (s for s in run.trace.statements if word in (s.location.source or ""))
    return [(edit, "set here") for _, edit in run.edits(own)]
