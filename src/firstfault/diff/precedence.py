"""Of the things that differ in two stored runs, the one that comes first in an update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from firstfault.diff import draws, parting
from firstfault.diff.causes import Cause, both
from firstfault.diff.parting import Change, Pair
from firstfault.diff.spans import Span
from firstfault.rules import words


def first_difference(
    found: Span, facts: Sequence[dict[str, Any]], *, has_drifted: bool = False
) -> Cause:
    """Past the first update that differs, only data, draws and settings are no mere effects."""
    pair, training = found.pair, found.training
    is_exact = pair is not None and pair.after.step == found.first and not has_drifted
    changes = parting.changes(pair) if pair else []
    structure, figures = _structure(*facts), _figures(found)
    if pair and is_exact and pair.differs("start"):
        seeds = [own.get("seed") for own in facts]
        why = structure or f"The seed is {seeds[1]}, and was {seeds[0]}." * (seeds[0] != seeds[1])
        text = words.sentences("The weights differ before the first update.", why)
        return _cause("start", "the runs start from other weights", text, not why)
    has_other_inputs = pair is not None and (pair.differs("inputs") or pair.differs("batch"))
    has_other_loss = not is_exact or (pair is not None and pair.differs("loss"))
    generator = next(iter(_generators(training.pairs, pair)), None) if pair else None
    moved = f"The state of {draws.named(generator)} differs too." if generator else None
    numeric = [change for change in changes if change.is_numeric]
    if pair and has_other_inputs and has_other_loss and (is_exact or not numeric):
        where = f"At update {pair.after.step}"
        if pair.differs("order"):
            text = words.sentences(f"{where}, the loader chose other samples.", moved)
            return _cause("data", "the data comes in another order", text)
        what = (
            "the model's input" if pair.differs("inputs") else "the batch, but not its first input,"
        )
        text = words.sentences(f"{where}, {what} holds other values.", moved)
        return _cause("data", "the data differs", text, not moved)
    is_forward = (
        pair.differs("loss")
        if pair and is_exact
        else bool(found.figure and found.figure[1] == "loss")
    )
    if numeric and not (is_exact and is_forward):
        texts = (_setting(pair, change) for change in numeric[:4])
        was, now = both(numeric[0].before, numeric[0].after)
        name, owner = numeric[0].name, numeric[0].owner.partition(" ")[0]
        subject = f"the {owner}" if name == "class" else f"`{name}`"
        return _cause("setting", f"{subject} is {now}, not {was}", " ".join(texts))
    flags = " ".join(f"`{c.name}` is {c.after}, and was {c.before}." for c in changes[:4])
    if found.figure and found.figure[1] == "learning_rate":
        return _cause("setting", "the learning rate differs", figures)
    if is_forward and generator and not structure:
        text = f"The state of {draws.named(generator)} differs."
        return _cause("random", "the random state differs", words.sentences(text, figures))
    if is_forward:
        same = (
            "The weights and the input are the same."
            if is_exact and pair and pair.after.inputs is not None
            else None
        )
        title = "the forward pass differs" if is_exact else "the loss differs"
        text = words.sentences(same, figures or "The loss has other bits.", structure, flags)
        return _cause("forward", title, text, not structure)
    if (pair and is_exact and pair.differs("gradients")) or found.figure:
        text = words.sentences("The loss is the same, and the gradients are not.", figures, flags)
        return _cause("gradient", "the gradients differ", text, True)
    text = "The loss and the gradients are the same, and the weights that they lead to are not."
    text = text if is_exact else "The weights differ, while loss and gradient norm do not show it."
    return _cause("update", "the update differs", words.sentences(text, flags), True)


def _cause(kind: str, title: str, text: str, may_be_rounding: bool = False) -> Cause:
    return Cause(kind, title, text, "", may_be_rounding=may_be_rounding)


def _setting(pair: Pair | None, change: Change) -> str:
    kind = ((pair.after.settings or {}) if pair else {}).get(change.owner, {}).get("class")
    owner = f"`{kind}`" if kind else f"the {change.owner.partition(' ')[0]}"
    was, now = both(change.before, change.after)
    is_class = change.name == "class"
    subject = f"The {change.owner.partition(' ')[0]}" if is_class else f"`{change.name}` of {owner}"
    return f"{subject} is {now}; before it was {was}."


def _figures(found: Span) -> str:
    if found.figure is None:
        return ""
    step, column = found.figure
    was, now = both(found.training.theirs[column][step], found.training.ours[column][step])
    return f"At update {step} the {column.replace('_', ' ')} is {now}; before it was {was}."


def _generators(pairs: Sequence[Pair], pair: Pair) -> list[str]:
    """One that was never seeded always differs. It counts only if the program draws from it."""
    return [
        name for name in pair.generators() if len({p.after.random.get(name) for p in pairs}) > 1
    ]


def _structure(before: dict[str, Any], after: dict[str, Any]) -> str:
    """The first module that is built differently. Names do not count."""
    theirs, ours = (_layers(facts) for facts in (before, after))
    for old, new in zip(theirs, ours, strict=False):
        name = f"`{new.get('name') or 'the model'}`"
        if old.get("class") != new.get("class"):
            return (
                f"The layer {name} is `{new.get('class')}`, where there was `{old.get('class')}`."
            )
        if changes := parting.changed("", old["settings"], new["settings"]):
            was, now = both(changes[0].before, changes[0].after)
            return (
                f"{name} ({new.get('class')}) has `{changes[0].name}` {now}; before it was {was}."
            )
    is_longer = theirs and ours and len(theirs) != len(ours)
    return f"The model has {len(ours)} layers, and had {len(theirs)}." if is_longer else ""


def _layers(facts: dict[str, Any]) -> list[dict[str, Any]]:
    listed = facts.get("modules")
    found = [m for m in listed if isinstance(m, dict)] if isinstance(listed, list) else []
    own = [m for m in found if isinstance(m.get("settings"), dict) and m["settings"]]
    ignored = ("inplace", "is_hf_initialized")
    own = [m for m in own if m.get("class") not in ("Sequential", "ModuleList", "ModuleDict")]
    return [
        {**m, "settings": {k: v for k, v in m["settings"].items() if k not in ignored}} for m in own
    ]
