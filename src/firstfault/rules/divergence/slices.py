"""An operation that goes wrong with padding, in a batch or with a cache."""

from __future__ import annotations

import re
from collections.abc import Sequence

from firstfault.observations.divergence import Fault, Measured, Operation, Remedy, Slice
from firstfault.rules import words
from firstfault.rules.divergence.phrases import amount, named, sentences, worst_element

# For an operation that was seen to read outside its slice, by its name.
_AGAINST_LEAKS = {
    "attention|softmax": "Mask the padding here: no token may attend to it.",
    "lstm|gru|rnn": "Pack the sequences with `pack_padded_sequence`, so that it skips the padding.",
    "getitem|index|gather|select": "Take the index from where the mask has the real tokens.",
    "conv": "Set the padded positions to zero before it.",
    "norm": "Take its statistics over the real positions only, or run each sample alone.",
    "mean|sum|max|min|pool|std|var": "Reduce over the real positions only, with the mask.",
}


def has_other_steps(fault: Fault) -> bool:
    """Whether they tell more than the slices do."""
    ours, theirs = fault.candidate_steps, fault.reference_steps
    is_explained = fault.sliced and fault.sliced.is_explained
    return not is_explained and [s.name for s in ours] != [s.name for s in theirs]


def explanation(fault: Fault, blamed: Measured, sliced: Slice) -> tuple[str, str]:
    operation, own = blamed.operation, blamed.own or blamed.inherited
    who = f"`{operation.node}`" if operation.is_stored else named(operation)
    ours, theirs = _parts(sliced.ours, sliced.theirs)
    pairing = f"{ours[0].upper()}{ours[1:]} should equal {theirs}, of shape {list(sliced.shape)}"
    symptom = fault.symptom and f"The data first differs at {named(fault.symptom.operation)}."
    if sliced.picked:
        return f"{who} picks the wrong position", (
            f"It takes {sliced.picked[0]} of its operand. The values that the reference takes are "
            f"at {sliced.picked[1]} there."
        )
    if sliced.positions:
        got, expected = map(_counted, sliced.positions)
        return f"{who} gives the wrong positions", sentences(
            f"{pairing}. It counts {got} where the reference counts {expected}.", symptom
        )
    measured = f"{pairing}, and {amount(own)}. {worst_element(own)}" if own else f"{pairing}."
    if sliced.leaks_from:
        rest = "the other samples of the batch" if sliced.is_batch else "the padding"
        return f"{who} reads {rest}", sentences(
            measured,
            f"Its operand agrees with the reference's in {sliced.leaks_from}. When the values "
            "outside that slice are changed, the result changes too.",
            "It keeps no running statistics (`track_running_stats=False`), so it takes those of "
            "the batch, in eval mode too."
            if _is_untracked(operation)
            else None,
        )
    if sliced.found:
        ours, theirs = _parts(*sliced.found)
        return f"{who} takes the wrong positions", sentences(
            measured, f"In fact, {ours} equals {theirs}.", symptom
        )
    other = fault.counterpart
    constants = (
        f"Its constants are {operation.constants or 'none'}, and the reference's "
        f"{other.constants or 'none'}."
        if other and other.name == operation.name and other.constants != operation.constants
        else None
    )
    return f"{who} computes another result than the reference on the same slice", sentences(
        measured,
        f"It is the reference's times {fault.scale:.4g}." if fault.scale else None,
        constants,
        symptom,
    )


def advice(fault: Fault, sliced: Slice) -> str | None:
    assert fault.blamed
    remedy, operation = fault.proof and fault.proof.remedy, fault.blamed.operation
    if remedy == Remedy.POSITION_IDS:
        return (
            "Pass the model position ids that skip the padding:\n"
            "    position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)"
        )
    if remedy == Remedy.CAUSAL_FROM_THE_END:
        return (
            "`is_causal=True` counts from the first key, and so hides the cache. Instead, pass:\n"
            "    attn_mask=torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)"
        )
    if sliced.picked:
        return "Take the index from where the mask has the real tokens, on whichever side it pads."
    if sliced.positions or sliced.found:
        if sliced.theirs and not sliced.ours:
            return "Count the positions on from the number of tokens that came before."
        return "Count the positions from each sample's first real token."
    if not sliced.leaks_from:
        return None
    if _is_untracked(operation):
        return (
            "Build the layer with `track_running_stats=True`, let it gather its statistics on "
            "training data, and run it in eval mode."
        )
    if "batch_norm" in operation.name and "training=True" in operation.constants:
        return "Use running statistics in place of the batch's: call `model.eval()`."
    if sliced.is_batch:
        return "Let it work within each sample, and not along the batch's axis."
    known = (text for names, text in _AGAINST_LEAKS.items() if re.search(names, operation.name))
    return next(known, None)


def _is_untracked(operation: Operation) -> bool:
    return "running_mean=None" in operation.constants


def _parts(ours: str, theirs: str) -> tuple[str, str]:
    return (
        f"the slice {ours} of its result" if ours else "its result",
        f"the slice {theirs} of the reference's" if theirs else "the reference's",
    )


def _counted(positions: Sequence[float]) -> str:
    return ", ".join(map(words.number, positions[:3])) + " and so on" * (len(positions) > 3)
