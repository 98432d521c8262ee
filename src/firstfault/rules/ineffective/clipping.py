"""Clipping whose effect is not what was asked for."""

from __future__ import annotations

from firstfault.findings import Finding, Severity
from firstfault.observations.ineffective import ClipOrder, ClippedUpdate, UsedUp
from firstfault.rules import words
from firstfault.rules.words import number

# Rounding in low precision can leave a clipped norm just above its limit.
ROUNDING_SLACK = 1.05
ONLY_TO_LOG = 1e6  # A limit this high is a way to read the norm.
FEWEST_TIMES = 2  # Once may be a special first step.
_OTHER_SCALE = 1.5  # Below 2, the least that accumulation or a GradScaler divides by.
_SMALLEST_MEANT = 1e-2  # A limit that was multiplied by the scaler's scale comes out above this.
_TO_CONSTRUCTOR = "Pass it to the optimizer's constructor, as `grad_clip=`."
_IN_ORDER = "Clip after the last `backward()` and before `optimizer.step()`."
KEEP_A_LIST = "Keep the parameters in a list: `parameters = list(...)`."


def exceeds(update: ClippedUpdate) -> bool:
    return update.used > update.limit * ROUNDING_SLACK


def used_up(iterator: UsedUp) -> str:
    subject = f"`{iterator.name}` is" if iterator.name else "It was given"
    by = "an earlier pass over it"
    if iterator.consumed_at:
        by = f"the optimizer's constructor{words.line(iterator.consumed_at)}"
    return f"{subject} a one-shot iterator, and is empty: {by} has consumed it."


def judge_clipping(update: ClippedUpdate) -> Finding | None:
    reason = _rescaled(update) if update.order is ClipOrder.IN_PLACE else _misplaced(update)
    if reason is None:
        return None
    title, why, fix = reason
    measure = "a largest value" if update.by_value else "a norm"
    is_harmless = update.order is not ClipOrder.IN_PLACE and not exceeds(update)
    iterator, penalty = update.iterator, update.empty_penalty_at
    return words.warning(
        "ineffective/clipping",
        title,
        words.sentences(
            f"Clipping to {measure} of {number(update.limit)} was asked for; the update at step "
            f"{update.step} used {measure} of {number(update.used)}.",
            why,
            "No update that was examined went over the limit." if is_harmless else None,
            f"The term of the loss{words.line(penalty)} sums over it too, and is always 0."
            if penalty
            else None,
        ),
        fix,
        (update.stored_at, "nothing reads this"),
        (update.clip_call, "clipping is asked for here"),
        (update.created_at, "the optimizer is built here"),
        (iterator.made_at if iterator else None, "the iterator is made here"),
        (penalty, "this sums over nothing"),
        (iterator.consumed_at if iterator else None, "this uses it up"),
        (update.update_call, "the update is made here"),
        (update.backward_call, "backward is called here"),
        severity=Severity.NOTE if is_harmless or update.may_be_optional else Severity.WARNING,
        op=update.function,
        step=update.step,
        evidence={"limit": update.limit, "used": update.used, "rescaled": update.rescaled},
    )


def _misplaced(update: ClippedUpdate) -> tuple[str, str, str]:
    match update.order:
        case ClipOrder.NO_PARAMETERS:
            iterator = update.iterator
            return (
                "gradient clipping is given no parameters",
                used_up(iterator) if iterator else "The call got an empty list of parameters.",
                KEEP_A_LIST if iterator else "Pass `model.parameters()`.",
            )
        case ClipOrder.AFTER_UPDATE:
            why = "The call comes after the update has used the gradients."
            return "gradients are clipped only after the update", why, _IN_ORDER
        case ClipOrder.BEFORE_BACKWARD:
            why = "The call comes before backward has made this update's gradients."
            return "gradients are clipped before backward has made them", why, _IN_ORDER
        case ClipOrder.BETWEEN_PASSES:
            why = "Another backward pass adds to the gradients after the call, before the update."
            return "gradients grow again after they are clipped", why, _IN_ORDER
        case ClipOrder.UNREAD:
            why = f"The optimizer does not read `{update.place}`, so it never clipped."
            return "gradient clipping is set where nothing reads it", why, _TO_CONSTRUCTOR
        case ClipOrder.UNUSED:
            why = f"The `{update.function}` was never called, and no optimizer that ran holds it."
            return "gradient clipping reaches no parameter", why, _TO_CONSTRUCTOR
        case ClipOrder.IGNORED:
            return (
                f"{update.place} ignores its `grad_clip`",
                f"{update.place} accepts the argument, and never applies it.",
                "Clip inside the closure, after backward, with `nn.utils.clip_grad_norm_`.",
            )
        case ClipOrder.LIST_DROPPED:
            why = f"`{update.function}` returns new gradients, and leaves the parameters' own."
            return "the clipped gradients are thrown away", why, _TO_CONSTRUCTOR
        case ClipOrder.RESULT_DROPPED:
            return (
                "the clipped gradient is thrown away",
                f"`{update.function}` returns a new tensor, which is not used, and leaves the "
                "gradient as it was.",
                f"Clip in place, with `{update.function}_`, or call `nn.utils.clip_grad_value_`.",
            )
    return (
        "clipping is applied to other parameters than the update's",
        "None of the clipped parameters belongs to this optimizer, and no update uses their "
        "gradients.",
        "Pass the parameters of the model that this optimizer trains.",
    )


def _rescaled(update: ClippedUpdate) -> tuple[str, str, str] | None:
    factor = update.rescaled
    if factor is None or 1 / _OTHER_SCALE < factor < _OTHER_SCALE:
        return None
    bound = update.limit * factor
    title = f"clipping bounds the update at {number(bound)}, not at {number(update.limit)}"
    if update.unscaled:
        why = (
            "The gradients were clipped while still multiplied by the GradScaler's scale of "
            f"{number(1 / factor)}, and unscaled afterwards."
        )
        fix = "Call `scaler.unscale_(optimizer)` before clipping."
        return (title, why, fix) if bound < _SMALLEST_MEANT else None
    why = (
        "After the clipping, and before the update, every gradient is multiplied by "
        f"{number(factor)}."
    )
    return title, why, "Scale the gradients, or the loss, first; clip last."
