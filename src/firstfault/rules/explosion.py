"""Overflows that end a long climb: through layers or time steps, or over past updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.nonfinite import Growth, NonfiniteFault, Operation, Training
from firstfault.observations.summary import StepSummary
from firstfault.rules import mechanisms, words
from firstfault.rules.words import number

# A run has diverged when, since its gradient was last ordinary, both grew by these factors.
_GRADIENT_GROWTH, _WEIGHT_GROWTH = 1e3, 5.0
_ORDINARY = 10.0
_RECENT_STEPS = 10
_UNUSUAL = 1.5
_COLUMNS = 6
_UNSCALED = 100.0
_FUSED_LOOPS = ("RNN", "SimpleRNN", "GRU", "LSTM")


def current_loss(fault: NonfiniteFault) -> float | None:
    current = _current(fault)
    return current.loss if current else None


def spares_loss(fault: NonfiniteFault) -> bool:
    """Whether only the gradients are not finite."""
    loss = current_loss(fault)
    return bool(damage(fault)) and loss is not None and math.isfinite(loss)


def follows_sound_steps(fault: NonfiniteFault) -> bool:
    """Whether this is a step of a training in which other batches have been sound."""
    if _current(fault) is None:
        return False
    figures = (r.gradient_norm if r.loss is None else r.loss for r in _earlier(fault))
    return any(figure and math.isfinite(figure) for figure in figures)


def damage(fault: NonfiniteFault) -> str | None:
    training = fault.training
    if not training or not training.bad_gradients:
        return None
    bad = len(training.bad_gradients)
    if bad == 1:
        return f"The gradient of `{training.bad_gradients[0]}` is not finite."
    total = f" of {training.parameters}" if training.parameters else ""
    return f"{bad}{total} parameters got non-finite gradients."


def unusual_batch(fault: NonfiniteFault) -> str | None:
    current, earlier = _current(fault), _earlier(fault)
    if current is None or not earlier:
        return None
    shape = current.batch_shape or ()
    shapes = [r.batch_shape for r in earlier if r.batch_shape and len(r.batch_shape) == len(shape)]
    for dim, size in enumerate(shape if shapes else ()):
        usual = [other[dim] for other in shapes]
        if size >= _UNUSUAL * max(usual):
            return (
                f"This batch is unusually long: its input has shape {list(shape)}, with {size} "
                "along "
                f"dimension {dim}, where the last {len(usual)} had {_span(usual)}."
            )
    calls = [record.model_calls for record in earlier]
    if current.model_calls >= _UNUSUAL * max(calls) > 0:
        return (
            f"This step made {current.model_calls} module calls, where the last {len(calls)} made "
            f"{_span(calls)}."
        )
    return None


def weight_jump(fault: NonfiniteFault) -> str | None:
    """A few updates that threw the weights far. It may be the cause, without proving it."""
    training, recent = fault.training, _earlier(fault)[-_RECENT_STEPS:]
    norms = [record.weight_norm for record in recent if record.weight_norm]
    if not training or not norms:
        return None
    start = training.first_weight_norm if recent[0].step == 0 else norms[0]
    if not start or not norms[-1] >= _WEIGHT_GROWTH * max(start, 1.0):
        return None
    rate = f" at a learning rate of {number(recent[-1].rate)}" if recent[-1].rate else ""
    return (
        f"The last {words.count(len(recent), 'update')}{rate} took the weight norm from "
        f"{number(start)} to {number(norms[-1])}."
    )


def judge_growth(
    fault: NonfiniteFault, first_op: Operation, growth: Growth | None
) -> Finding | None:
    if growth is None or not mechanisms.is_overflow(first_op):
        return None
    what, dtype = "gradient" if first_op.backward else "activation", first_op.result.dtype
    (first, low), (last, high) = growth.stages[0], growth.stages[-1]
    rate = math.exp((math.log(high) - math.log(low)) / (len(growth.stages) - 1))
    if growth.repeated:
        title = (
            f"{what} explodes and overflows "
            f"{dtype}{words.inside(growth.amplifier, growth.amplifier_type)}"
        )
        climb = (
            f"grows about {rate:.2g}x per call, from {number(low)} at call {first} to "
            f"{number(high)} at call {last}"
        )
        label = f"runs {growth.calls} times; the {what} overflows after call {last}"
    else:
        title = f"{what} explodes through {len(growth.stages)} layers and overflows {dtype}"
        climb = (
            f"grows about {rate:.2g}x per layer, from {number(low)} at `{first}` to "
            f"{number(high)} at `{last}`"
        )
        label = f"the {what} grows most here"
    weight = (
        f"It gains most through `{growth.weight}`, whose std is {number(growth.weight_std)}."
        if growth.weight
        else None
    )
    location = growth.location or first_op.location
    loss, training = current_loss(fault), fault.training
    shown = [
        growth.stages[n]
        for n in words.spaced(len(growth.stages), _COLUMNS if growth.repeated else 4)
    ]
    return Finding(
        rule="nonfinite/backward" if first_op.backward else "nonfinite/forward",
        severity=Severity.ERROR,
        title=title,
        cause=words.sentences(
            f"In {'backward' if first_op.backward else 'forward'}, the {what} {climb}; {dtype} "
            f"ends at {number(words.LARGEST[dtype])}.",
            weight,
            unusual_batch(fault),
            damage(fault),
        ),
        op=first_op.op,
        module=growth.amplifier or first_op.module,
        location=location,
        label=label,
        related=words.related(
            location,
            [
                (growth.weight_set_at, f"`{growth.weight}` is set here"),
                (first_op.location, f"`{first_op.op}` overflows here"),
                (
                    training.backward_at if training and first_op.backward else None,
                    f"the loss was {number(loss)}",
                ),
            ],
        ),
        fix=Fix(_growth_fix(first_op, growth)),
        evidence={
            "growth_per_stage": rate,
            "table_title": "growth",
            "table": [
                ["call" if growth.repeated else "layer", *(name for name, _ in shown)],
                [what, *(number(peak) for _, peak in shown)],
            ],
        },
    )


def _growth_fix(first_op: Operation, growth: Growth) -> str:
    if first_op.backward and growth.repeated and growth.amplifier_type not in _FUSED_LOOPS:
        hook = "".join(f"\n    {line}" for line in first_op.dialect.error_clipping("state", 1))
        return (
            "Clipping after backward comes too late. Bound the gradient inside the loop, on the "
            f"state that this line returns:{hook}"
        )
    if first_op.backward and growth.repeated:
        return (
            "Clipping after backward comes too late. Cut long sequences into chunks and detach "
            "the state between them, or start from smaller recurrent weights."
        )
    if growth.repeated:
        return "Bound or normalise the state in each round, or start from smaller weights."
    return (
        "Start from smaller weights (std about 1 / sqrt(fan_in)), or normalise between the layers."
    )


def judge_divergence(fault: NonfiniteFault, first_op: Operation) -> Finding | None:
    training = fault.training
    if training is None:
        return None
    mechanism = mechanisms.explain(first_op)
    ending = f"At last {mechanism.headline}{words.line(first_op.location)}."
    if training.evaluation and training.trial_weight_norm is not None:
        if not mechanism.overflow or training.line_search:
            return None
        return _overshoot(
            fault,
            training,
            first_op,
            f"{mechanism.headline}{words.line(first_op.location)}. {mechanism.why}",
        )
    story = divergence_story(training)
    if story is None:
        return None
    inputs = fault.outlier.largest if fault.outlier else 0.0
    scale = f"The inputs reach {number(inputs)}." if inputs >= _UNSCALED else None
    return divergence_finding(
        training, words.sentences(story, scale, ending), first_op, bool(scale)
    )


def divergence_story(training: Training) -> str | None:
    run = _climb(training)
    if run is None:
        return None
    first, last = run[0], run[-1]
    weights = [record.weight_norm for record in run if _is_positive(record.weight_norm)]
    start = (
        training.first_weight_norm
        if first.step == 0 and training.first_weight_norm
        else weights[0]
        if weights
        else None
    )
    if not weights or not start or (weights[-1] or 0) < _WEIGHT_GROWTH * start:
        return None
    rates = [record.rate for record in run if record.rate]
    rate = f" The learning rate was {_span(rates, number)}." if rates else ""
    overflowed = next(
        (r for r in training.history[:-1] if r.step >= first.step and r.loss == math.inf), None
    )
    loss = f" The loss first overflowed at step {overflowed.step}." if overflowed else ""
    return (
        f"From step {first.step} to step {last.step} the gradient norm grew from "
        f"{number(first.gradient_norm)} to "
        f"{number(last.gradient_norm)}, and the weight norm from {number(start)} to "
        f"{number(weights[-1])}.{loss}{rate}"
    )


def divergence_finding(
    training: Training, cause: str, first_op: Operation | None, unscaled: bool = False
) -> Finding:
    location = training.created_at or training.update_at
    onset = (_climb(training) or training.history)[0].step
    return Finding(
        rule="nonfinite/explosion",
        severity=Severity.ERROR,
        title="training diverges: the weights grow with each update until they overflow",
        cause=cause,
        op=first_op.op if first_op else None,
        module=first_op.module if first_op else None,
        location=location,
        label="these updates drive the weights up",
        related=words.related(
            location,
            [
                (first_op.location if first_op else None, "the overflow happens here"),
                (training.update_at, "the update is made here"),
            ],
        ),
        fix=Fix(
            ("Standardise the inputs and targets, or lower" if unscaled else "Lower")
            + " the learning rate, or clip the gradient norm."
        ),
        evidence={
            "onset_step": onset,
            **_history([r for r in training.history if r.step >= onset - 1]),
        },
    )


def _overshoot(
    fault: NonfiniteFault, training: Training, first_op: Operation, ending: str
) -> Finding:
    earlier = _earlier(fault)
    start = earlier[-1].weight_norm if earlier else training.first_weight_norm
    location = training.created_at or training.update_at
    searches = training.line_search is False
    return Finding(
        rule="nonfinite/explosion",
        severity=Severity.ERROR,
        title=f"{training.optimizer} overshoots within one step, and the loss overflows",
        cause=(
            f"The closure was finite {words.count(training.evaluation, 'time')} in this step. "
            f"Then {training.optimizer}"
            f"{', which has no line search,' if searches else ''} had moved the weight norm from "
            f"{number(start)} to "
            f"{number(training.trial_weight_norm)}, and there {ending}"
        ),
        op=first_op.op,
        module=first_op.module,
        location=location,
        label="this optimizer takes the step",
        related=words.related(
            location,
            [
                (first_op.location, "the overflow happens here"),
                (training.update_at, "the update is made here"),
            ],
        ),
        fix=Fix('Pass `line_search_fn="strong_wolfe"`.' if searches else "Lower the step size."),
    )


def _climb(training: Training) -> list[StepSummary] | None:
    """The steps since the gradient norm was last ordinary, if it has soared since."""
    known = [(r, r.gradient_norm or 0.0) for r in training.history if _is_positive(r.gradient_norm)]
    if len(known) < 2:
        return None
    ordinary = _ORDINARY * sorted(norm for _, norm in known)[len(known) // 10]
    onset = max(n for n, (_, norm) in enumerate(known) if norm <= ordinary)
    return (
        [r for r, _ in known[onset:]]
        if known[-1][1] >= _GRADIENT_GROWTH * known[onset][1]
        else None
    )


def _history(records: Sequence[StepSummary]) -> dict[str, Any]:
    shown = [records[n] for n in words.spaced(len(records), _COLUMNS)]
    rows = {
        "loss": "loss",
        "gradient norm": "gradient_norm",
        "weight norm": "weight_norm",
        "learning rate": "rate",
    }
    table = [["step", *(str(record.step) for record in shown)]]
    for label, field in rows.items():
        series = [getattr(record, field) for record in shown]
        if any(value is not None for value in series):
            table.append([label, *map(number, series)])
    return {"table_title": "history", "table": table}


def _current(fault: NonfiniteFault) -> StepSummary | None:
    history = fault.training.history if fault.training else ()
    return history[-1] if history and history[-1].step == fault.step else None


def _earlier(fault: NonfiniteFault) -> list[StepSummary]:
    return [r for r in fault.training.history if r.step < fault.step] if fault.training else []


def _is_positive(value: float | None) -> bool:
    return value is not None and 0 < value < math.inf


def _span(series: Sequence[Any], show: Callable[[Any], str] = str) -> str:
    low, high = show(min(series)), show(max(series))
    return low if low == high else f"{low} to {high}"
