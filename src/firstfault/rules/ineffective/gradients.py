"""Gradients that never reach their parameters, or are thrown away before the update."""

from __future__ import annotations

from firstfault.findings import Finding, Severity
from firstfault.observations.dialect import TORCH, Dialect
from firstfault.observations.ineffective import Break, Cut, DiscardedGradients, MissingGradients
from firstfault.rules import words

_STORIES = {
    Cut.DETACHED: (
        "`{op}`{line} detaches the value from the graph",
        "Remove the `{op}`; if the cut is meant, set `{dialect.freeze}` on what lies before it.",
    ),
    Cut.NO_GRAD: (
        "`{op}`{line} runs under `no_grad`, which records no graph",
        "Move it out of `{dialect.package}.no_grad()`; if that is meant, set `{dialect.freeze}` on "
        "these parameters.",
    ),
    Cut.LEFT_TORCH: (
        "`{op}`{line} takes the numbers out of the graph, and what is built from them has no "
        "history",
        "Stay with tensors: use `{dialect.package}.stack` and {dialect.name}'s functions, not "
        "`.item()`, NumPy or `{dialect.new_tensor}(...)`.",
    ),
    Cut.DISCRETE: (
        "`{op}`{line} has no gradient",
        "Use a differentiable form there, such as probabilities in place of a threshold or an "
        "argmax.",
    ),
    Cut.FLAT: (
        "the gradient of `{op}`{line} is 0 everywhere",
        "Use a straight-through estimator: `x + (x.{op}() - x).detach()`.",
    ),
    Cut.CHECKPOINT: (
        "the reentrant checkpoint{line} gets no input that requires a gradient, so it records no "
        "graph",
        "Pass `use_reentrant=False`.",
    ),
    Cut.CUSTOM_FUNCTION: (
        "they are used inside `{op}`{line}, whose backward does not know them",
        "Pass them to `apply`, and return their gradients from `backward`.",
    ),
    Cut.NO_CREATE_GRAPH: (
        "`autograd.grad`{line} is called without `create_graph`, so its result is a constant",
        "Pass `create_graph=True`.",
    ),
    Cut.RESULT_DROPPED: (
        "the result of `{op}`{line} is neither used nor returned",
        "Assign the layer's result, as in `x = layer(x)`, or remove the layer.",
    ),
}
_MAY_BE_PLANNED = (Cut.DETACHED, Cut.NO_GRAD, Cut.DISCRETE)


def story_of(cause: Break, dialect: Dialect = TORCH) -> tuple[str, str]:
    """What happens at the break, and the fix."""
    why, fix = _STORIES[cause.cut]
    op = cause.maker.op
    return why.format(op=op, line=words.line(cause.maker.location)), fix.format(
        op=op, dialect=dialect
    )


def is_plain_to_see(seen: MissingGradients) -> bool:
    """Otherwise this may be the first phase of a plan, or a part that few batches use."""
    is_accident = seen.cause is not None and seen.cause.cut not in _MAY_BE_PLANNED
    return is_accident or seen.loss_is_cut or not seen.called_backward


def judge_missing(seen: MissingGradients) -> Finding:
    cause, count = seen.cause, len(seen.missing)
    why, fix = story_of(cause, seen.dialect) if cause else (None, "")
    gets = "a gradient of exactly 0" if seen.all_zero else "no gradient"
    facts = (
        f"At each of the {seen.updates} updates examined, {count} of {seen.trainable} trainable "
        f"parameters had {gets}: {words.listed(seen.missing)}."
    )
    rule, title = (
        "no-gradient",
        f"{words.some(seen.missing)} {'gets' if count == 1 else 'get'} {gets}" if count else "",
    )
    gravest = Severity.WARNING
    # Frozen by `no_grad`, or not used: both are common in programs that are meant that way.
    is_proved = cause is not None and (cause.cut is not Cut.NO_GRAD or seen.singled_out)
    if not seen.called_backward:
        title, is_proved = "the optimizer steps, but backward is never called", True
        why, fix = None, "Call `loss.backward()` before `optimizer.step()`."
    elif seen.loss_is_cut:
        rule, title, is_proved = (
            "loss",
            "the loss is cut off from the model, and no parameter gets a gradient",
            True,
        )
        fix = fix or (
            "Compute the loss from the model's output with tensor operations, and do not set "
            f"`{seen.dialect.gradient_flag}` on it."
        )
        if not seen.trainable:
            facts = "Backward reaches no parameter: every one of the optimizer's is frozen."
            fix = (
                f"Set `{seen.dialect.unfreeze}` on the parameters that should train, and not on "
                "the loss."
            )
    elif cause is None and seen.all_zero and seen.loss_is_zero:
        title, is_proved, gravest = "the loss is exactly 0 at every step", True, Severity.ERROR
        fix = "Check for a mask or an ignore index that leaves out every label."
    elif cause is None and seen.all_zero:
        is_proved = 2 * count > seen.trainable
        fix = (
            "Check for weights that all start at 0, for activations that are never on, and for a "
            "mask or ignore index that leaves out every sample."
        )
    elif cause is None:
        why, fix = (
            "the loss did not use them",
            "If they are not meant to train, remove or freeze them.",
        )
    is_used = cause is not None and cause.cut is not Cut.RESULT_DROPPED
    lead = "The loss depends on them, but" if is_used else "In those steps"
    return words.warning(
        f"ineffective/{rule}",
        title,
        words.sentences(facts, why and f"{lead} {why}."),
        fix,
        (cause.maker.location if cause else None, "the gradient stops here"),
        (seen.backward_at if seen.loss_is_cut else None, "this reaches no parameter"),
        (None if seen.called_backward else seen.update_at, "this has no gradient to use"),
        (seen.created_at, "the optimizer is given them here"),
        (seen.backward_at, "backward is called here"),
        severity=gravest if is_proved else Severity.NOTE,
        op=cause.maker.op if cause else None,
        module=cause.module if cause else None,
        step=seen.step,
        evidence={"parameters": list(seen.missing[:20]), "trainable": seen.trainable},
    )


def judge_discarded(seen: DiscardedGradients) -> Finding:
    is_all = seen.discarded == seen.passes
    share = (
        "the gradients of backward"
        if seen.passes == 1
        else f"the accumulated gradients of {seen.discarded} of the {seen.passes} backward passes"
    )
    return words.warning(
        "ineffective/accumulation",
        "gradients are cleared before the update uses them"
        if is_all
        else "accumulated gradients are thrown away before the update",
        f"In each of {seen.updates} updates in a row, {share} were "
        f"cleared{words.line(seen.cleared_at)} before any optimizer stepped, and nothing read "
        "them. "
        + (
            "The update has no gradient to use."
            if is_all
            else "The update uses only what came after."
        ),
        f"Call `{seen.dialect.zero_grad}()` only right after `optimizer.step()`.",
        (seen.cleared_at, "this clears them"),
        (seen.backward_at, "this pass is lost"),
        (seen.update_at, "the update is made here"),
        op=seen.dialect.zero_grad,
        step=seen.step,
        evidence={"discarded": seen.discarded, "passes": seen.passes},
    )
