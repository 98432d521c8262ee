"""A finite spike: cross the batch with the weights, to see which of them is to blame."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.torch.audit.learning.copies import (
    FEWEST_UPDATES,
    affordable_updates,
    marks_of,
)
from firstfault.frameworks.torch.audit.learning.course import Course
from firstfault.frameworks.torch.audit.learning.lesson import Lesson, Tensors
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.replay.running import Unfit
from firstfault.frameworks.torch.trace.script import Value
from firstfault.observations.learning import BadBatch
from firstfault.rules.learning.spikes import judge_restart
from firstfault.training.learning import spikes, trends
from firstfault.training.learning.spikes import Outlier

_CALMER = (0.1, 0.01)  # Times the rate, where the earlier one is not known.


@dataclass
class Jump(spikes.Jump):
    earlier: Tensors  # The weights before it.
    later: Tensors


def cross(course: Course, loss: float, ceiling: float) -> Outlier | Jump | None:
    """Before the update of a step whose loss is above the ceiling."""
    weights = course.pattern.live_weights()
    on_others = _loss(course.early, weights)
    present = _present(course, weights, loss)
    if on_others <= ceiling / 2 and present:
        return _outlier(course, present, weights, loss, on_others, ceiling)
    if not course.is_small:
        return None
    course.take_weights(course.pattern)
    step, earlier = course.before_jump()
    is_worse = on_others >= trends.JUMP * _loss(course.early, earlier)
    if not is_worse or (present and trends.JUMP * _loss([present], earlier) > loss):
        return None  # The data has changed, too.
    before, after = (marks_of(course.early, own).figure for own in (earlier, weights))
    # A slow rise may not show on all of them yet, and a later spike will.
    return Jump(step, earlier, dict(course.weights)) if after >= trends.JUMP * before else None


def _present(course: Course, weights: Tensors, loss: float) -> Lesson | None:
    """This step, if its batch can be found."""
    assert course.fields
    try:
        lesson = course.pattern.prepared_from(course.fields.present())
        again = _loss([lesson], weights)
    except Unfit:
        return None
    return lesson if spikes.is_reproduced(loss, again) else None


def _loss(lessons: list[Lesson], weights: Tensors) -> float:
    """The lower median, as one of them may hold a bad sample too."""
    return statistics.median_low(float(lesson.loss_of(weights)) for lesson in lessons)


def _outlier(
    course: Course, present: Lesson, weights: Tensors, loss: float, on_others: float, ceiling: float
) -> Outlier | None:
    assert course.fields
    for place, value in enumerate(present.given):
        tensor = present.batch[id(value.ref)]
        if not (tensor.is_floating_point() and tensor.dim() and tensor.numel()):
            continue
        earlier = _same_field(course.early, place, value)
        rows = [t.float().reshape(len(t), -1) for t in (tensor, *earlier) if t.numel()]
        middle = torch.cat([part.flatten() for part in rows]).median()
        far = torch.cat([(part - middle).abs().amax(1) for part in rows])
        usual = spikes.usual_distance(far.tolist()) if len(rows) > 1 else None
        if not usual or not len(bad := (far[: len(tensor)] > usual).nonzero().flatten()):
            continue
        ordinary = [part[(part - middle).abs().amax(1) <= usual] for part in rows]
        donor = next(
            (part[0] for part in ordinary if len(part) and part.shape[1] == rows[0].shape[1]), None
        )
        mended = tensor.clone()
        mended[bad] = (middle if donor is None else donor.view(tensor.shape[1:])).to(tensor)
        without = _loss([present.on({id(value.ref): mended})], weights)
        if not without <= ceiling:
            continue
        position = int(far[: len(tensor)].argmax())
        element = int((rows[0][position] - middle).abs().argmax())
        batch = course.fields.batch(value)
        is_aligned = batch and (batch.indices is None or len(batch.indices) == len(tensor))
        seen = BadBatch(
            step=course.history.step,
            loss=loss,
            usual=trends.level(course.history) or math.nan,
            on_others=on_others,
            without=without,
            field=course.field(value),
            position=position,
            element=values.unravel(element, tuple(tensor.shape[1:]))
            if rows[0].shape[1] > 1
            else (),
            count=len(bad),
            value=float(rows[0][position, element]),
            low=min(float(part.min()) for part in ordinary if len(part)),
            high=max(float(part.max()) for part in ordinary if len(part)),
            sample=batch.sample(position) if batch and is_aligned else None,
        )
        return Outlier(seen, float(far[position]) / usual)
    return None


def _same_field(lessons: list[Lesson], place: int, like: Value) -> list[Tensor]:
    own = ((lesson, lesson.given[place]) for lesson in lessons if place < len(lesson.given))
    alike = ((s, v) for s, v in own if (v.dtype, len(v.shape)) == (like.dtype, len(like.shape)))
    return [lesson.batch[id(value.ref)] for lesson, value in alike]


def restart(course: Course, *, is_over: bool) -> Finding | None:
    jump = course.jump
    assert isinstance(jump, Jump)

    def crossed() -> spikes.Crossed:
        before, after = (marks_of(course.early, w) for w in (jump.earlier, jump.later))
        usual = statistics.mean(float(lesson.loss_of(jump.earlier)) for lesson in course.early)
        return spikes.Crossed(before.figure, after.figure, before.chance, usual)

    if (seen := course.restart(crossed, is_over=is_over)) is None:
        return None
    if course.recipe and affordable_updates(course.pattern):
        earlier = seen.earlier_rate
        own = [earlier] if earlier and seen.rate > trends.JUMP * earlier else []
        for rate in [*own, *(factor * seen.rate for factor in _CALMER)]:
            weights = course.recipe.train(jump.earlier, course.early, [rate] * FEWEST_UPDATES)
            if (calm := marks_of(course.early, weights).figure) <= 2 * seen.before:
                return judge_restart(replace(seen, calm_rate=rate, calm=calm))
    return judge_restart(seen)
