"""Weight decay and penalty terms that reach no parameter."""

from __future__ import annotations

from firstfault.findings import Finding
from firstfault.observations.ineffective import DeadTerm, DecayLoss, LostDecay, UnusedDecay
from firstfault.rules import words
from firstfault.rules.ineffective.clipping import KEEP_A_LIST, used_up
from firstfault.rules.ineffective.gradients import story_of
from firstfault.rules.words import number


def judge_decay(seen: UnusedDecay) -> Finding:
    if seen.key == "weight_decay":
        title = "weight decay reaches no parameter"
        cause = (
            f"Parameter group {seen.group} has a weight decay of {number(seen.value)} but is "
            f"empty of trainable parameters. All {seen.parameters} are in groups with no decay."
        )
        fix = (
            "Check the filter that fills this group against the names in "
            "`model.named_parameters()`."
        )
    else:
        title = (
            f"`{seen.key}` is not a setting of {seen.optimizer}, so that weight decay is not "
            "applied"
        )
        cause = (
            f"Parameter group {seen.group} sets the key `{seen.key}` to {number(seen.value)}. The "
            f"optimizer ignores it, and applies a weight decay of {number(seen.applied)} to every "
            "group."
        )
        fix = "Name the key `weight_decay`."
    return words.warning(
        "ineffective/decay",
        title,
        cause,
        fix,
        (seen.set_at, "nothing reads this key"),
        (seen.created_at, "the groups are given here"),
        step=0,
        evidence={"key": seen.key, "value": seen.value},
    )


def judge_lost_decay(seen: LostDecay) -> Finding:
    title, decay = "weight decay reaches no parameter", f"weight decay of {number(seen.value)}"
    names = seen.example and (
        f"It is asked about internal names, such as `{seen.example[0]}` for `{seen.example[1]}`, "
        "and not about attribute paths."
    )
    fix = (
        "Choose by attribute path, and hand the filter the internal names:\n"
        '    decayed = {p.name for n, p in model.named_parameters() if "bias" not in n}\n'
        f"    {seen.setting}=lambda name: name in decayed"
    )
    match seen.loss:
        case DecayLoss.UNREAD:
            why = f"{seen.optimizer} does not read `{seen.setting}`, so the {decay} is not applied."
            fix = "Pass it to the optimizer's constructor, as `weight_decay=`."
        case DecayLoss.IGNORED:
            why = f"{seen.optimizer} accepts a {decay}, and never applies it."
            fix = "Add the penalty to the loss, inside the closure."
        case DecayLoss.NONE_ACCEPTED:
            why = (
                f"`{seen.setting}` exempts all {seen.parameters} parameters, so {seen.optimizer} "
                f"applies its {decay} to none."
            )
            fix = fix if names else f"Check `{seen.setting}`: it gets each parameter itself."
        case DecayLoss.BIASES_ACCEPTED:
            title = "the weight decay filter misses the biases that it is written to exempt"
            why = (
                f"`{seen.setting}` rejects the attribute path of a bias, yet {seen.optimizer} "
                f"applies its {decay} to {seen.parameters} of them."
            )
    return words.warning(
        "ineffective/decay",
        title,
        words.sentences(why, names),
        fix,
        (seen.set_at, "the filter is written here" if names else "this has no effect"),
        (seen.created_at, "the optimizer is built here"),
        step=seen.step,
        evidence={"key": seen.setting, "value": seen.value},
    )


def judge_term(term: DeadTerm) -> Finding:
    subject = (
        "the weight penalty" if term.of_weights or term.iterator else "a penalty term of the loss"
    )
    added = f"The term that is added{words.line(term.added_at)}"
    if term.iterator:
        why, fix = (
            f"{added} is always 0, a sum over no parameters. {used_up(term.iterator)}",
            KEEP_A_LIST,
        )
    elif term.cause:
        story, fix = story_of(term.cause)
        kind = "a constant" if term.number is None else f"a Python number ({number(term.number)})"
        why = (
            f"{added} is {kind} to backward: it changes the loss, but gives no gradient, since "
            f"{story}."
        )
        if term.of_weights:
            fix = (
                "Compute it from the parameters themselves: no `.data`, `.detach()`, `.item()`, "
                "`state_dict()` or `no_grad`."
            )
    else:
        why = (
            f"{added} gives no gradient, since backward{words.line(term.backward_at)} is called "
            "on the loss without it."
        )
        fix = "Add the penalty before backward, and call backward on the sum."
    return words.warning(
        "ineffective/penalty",
        f"{subject} reaches no parameter",
        why,
        fix,
        (term.cause.maker.location if term.cause else None, "the gradient stops here"),
        (term.iterated_at, "this sums over nothing"),
        (term.iterator.made_at if term.iterator else None, "the iterator is made here"),
        (term.added_at, "the term is added here"),
        (term.backward_at, "backward is called here"),
        op=term.cause.maker.op if term.cause else None,
        step=term.step,
    )
