"""Parameters that get gradients and still do not learn."""

from __future__ import annotations

from firstfault.findings import Finding, Severity
from firstfault.observations.ineffective import (
    Neglect,
    NeverStepped,
    OrphanedParameters,
    StuckParameters,
)
from firstfault.rules import words
from firstfault.rules.words import number

_ADD_THEM = "Give them to the optimizer; if they are meant to stay fixed, set `{dialect.freeze}`."
_OF_THE_MODEL = (Neglect.CREATED_LATER, Neglect.UNFROZEN_LATER, Neglect.UNREGISTERED)
_NEGLECT = {
    Neglect.CREATED_LATER: (
        "They were created{event}, after the optimizer was built{built}.",
        "created here, after the optimizer",
        "Build the optimizer after the last change to the model.",
    ),
    Neglect.UNFROZEN_LATER: (
        "They were unfrozen{event}, after the optimizer was built without them{built}.",
        "unfrozen here",
        "{dialect.add_parameters}, or give the optimizer all parameters from the start.",
    ),
    Neglect.UNREGISTERED: (
        "`{holder}` uses them, but they are not registered in it, so `parameters()` and "
        "`state_dict()` leave them out.",
        "created here",
        "Hold layers in {dialect.register_layers}. A plain list or dict does not register them.",
    ),
    Neglect.OWN_FROZEN: (
        "The optimizer built{built} holds only frozen parameters{held}, so nothing is trained.",
        "created here",
        "Set `{dialect.unfreeze}` on the parameters that should train, and give the optimizer "
        "those.",
    ),
    Neglect.OTHER_PART: (
        "The optimizer built{built} holds other parameters of the same model{held}, and backward "
        "reaches none of them.",
        "created here",
        "Give the optimizer the parameters that the loss is computed from.",
    ),
    Neglect.OTHER_MODEL: (
        "The optimizer built{built} holds other parameters{held}. They get no gradient, and are "
        "no part of the model that does.",
        "created here",
        "Build the optimizer from the model that is trained, after it is last replaced or copied.",
    ),
    Neglect.LEFT_OUT: (
        "They were not seen to be loaded or trained since they were initialised.",
        "created here",
        _ADD_THEM,
    ),
    Neglect.UNKNOWN: ("", "created here", _ADD_THEM),
}


def neglect_of(
    *,
    optimizer_is_idle: bool,
    optimizer_is_frozen: bool,
    in_its_model: bool,
    created_later: bool,
    unregistered: bool,
    unfrozen_later: bool = False,
    untrained: bool = False,
) -> Neglect:
    """Why a parameter is in no optimizer. An idle optimizer's parameters get no gradient."""
    if optimizer_is_idle and optimizer_is_frozen:
        return Neglect.OWN_FROZEN
    if in_its_model and created_later:
        return Neglect.CREATED_LATER
    if optimizer_is_idle:
        return Neglect.OTHER_PART if in_its_model else Neglect.OTHER_MODEL
    if in_its_model and unfrozen_later:
        return Neglect.UNFROZEN_LATER
    if unregistered:
        return Neglect.UNREGISTERED
    return Neglect.LEFT_OUT if untrained else Neglect.UNKNOWN


def judge_orphans(seen: OrphanedParameters) -> Finding:
    why, role, fix = _NEGLECT[seen.neglect]
    why = why.format(
        event=words.line(seen.event_at),
        built=words.line(seen.created_at),
        holder=seen.holder,
        held=f" ({words.listed(seen.held)})" if seen.held else "",
    )
    places = [(seen.event_at, role), (seen.created_at, "the optimizer is built here")]
    is_about_optimizer = seen.neglect not in _OF_THE_MODEL
    one = len(seen.names) == 1
    return words.warning(
        "ineffective/no-optimizer",
        f"{words.some(seen.names)} {'gets a gradient but is' if one else 'get gradients but are'} "
        "in no optimizer",
        words.sentences(
            f"Backward reaches {words.listed(seen.names)} "
            f"({words.count(seen.elements, 'element')}), but no optimizer holds them, and "
            f"{words.count(seen.updates, 'update')} did not change them.",
            why,
        ),
        fix.format(dialect=seen.dialect),
        *(places[::-1] if is_about_optimizer else places),
        severity=Severity.NOTE if seen.neglect is Neglect.UNKNOWN else Severity.WARNING,
        module=seen.names[0].rpartition(".")[0] or None,
        step=seen.step,
        evidence={"parameters": list(seen.names[:20]), "elements": seen.elements},
    )


def judge_stuck(seen: StuckParameters) -> Finding | None:
    is_low = seen.dtype in ("bfloat16", "float16")
    is_rounded = 0 < seen.nudge < seen.spacing
    if not seen.names and not (is_low and is_rounded):
        return None
    which = (
        f"{len(seen.names)} of {seen.trainable} parameters did not move at all: "
        f"{words.listed(seen.names)}."
        if seen.names
        else None
    )
    facts = words.sentences(
        f"After {seen.updates} updates, {seen.share:.0%} of the sampled weights that had "
        "gradients are unchanged.",
        which,
    )
    title, why, fix = (
        "the updates do not move the weights",
        None,
        "Check that the optimizer's `step` writes to the parameters in place.",
    )
    if seen.rate == 0:
        why, fix = "The learning rate is 0.", "Set a learning rate above 0."
    elif is_rounded:
        subject = f" of {words.some(seen.names)}" if seen.names and seen.share < 0.5 else ""
        title = f"updates{subject} are lost to rounding in {seen.dtype}"
        why = (
            f"An update of about {number(seen.nudge)} rounds back to the old value: near "
            f"{number(seen.typical)}, {seen.dtype} values are at least {number(seen.spacing)} "
            "apart."
        )
        fix = (
            "Keep the parameters in float32, and compute under autocast."
            if is_low
            else "Raise the learning rate, or the scale of the loss."
        )
    return words.warning(
        "ineffective/not-moving",
        title,
        words.sentences(facts, why),
        fix,
        (seen.cast_at if is_low else None, f"the weights become {seen.dtype} here"),
        (seen.created_at, "the optimizer is set up here"),
        (seen.update_at, "the update is made here"),
        step=seen.step,
        evidence={
            "parameters": list(seen.names[:20]),
            "unchanged_share": seen.share,
            "dtype": seen.dtype,
        },
    )


def judge_never_stepped(seen: NeverStepped) -> Finding:
    return words.warning(
        "ineffective/not-moving",
        f"the {seen.optimizer} optimizer is never stepped",
        f"Backward ran {seen.passes:,} times and gave its parameters gradients, but the run made "
        "no update, so the weights never changed.",
        "Call `optimizer.step()` after backward.",
        (seen.backward_at, "no update follows this"),
        (seen.created_at, "the optimizer is built here"),
        step=0,
    )
