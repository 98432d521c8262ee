"""Labels that do not belong to their inputs: what could have parted them, and the measurement."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit.learning.copies import affordable_updates, marks_of, split
from firstfault.frameworks.torch.audit.learning.course import Course
from firstfault.frameworks.torch.audit.learning.goals import Marks
from firstfault.frameworks.torch.audit.learning.lesson import Lesson
from firstfault.frameworks.torch.trace.script import Value
from firstfault.observations.learning import Parting
from firstfault.training.learning import trends
from firstfault.training.learning.orders import parted_orders
from firstfault.training.learning.reorderings import lone_reorderings
from firstfault.watched import sites
from firstfault.watched.origins import Origins

_COMPARED_ROWS = 4096  # A cap on time.
# Samples for a copy. On fewer, a true relation may not show; less is asked where the names do.
_FEWEST_SAMPLES, _FEWEST_WITH_A_SIGN = 256, 64


def parting_of(course: Course) -> Parting:
    """The sooner it is first asked, the more of the program's variables it sees."""
    if course.parting is None:
        course.parting = _parting(course)
    return course.parting


def _parting(course: Course) -> Parting:
    goal, inputs, fields = course.pattern.goal, _varying(course.pattern), course.fields
    if not (goal and fields):
        return Parting()
    labels = goal.pairs[0][1]
    target, sources = fields.source(labels), filter(None, map(fields.source, inputs))
    other = next((s for s in sources if target and s.feed != target.feed), None)
    if pair := [s for s in (other, target) if s and other and s.shuffles]:
        return Parting(loaders=tuple(sites.location_of(source.created_at) for source in pair))
    origins = Origins(sites.frames_from(sys._getframe()), course.origins().files)
    ours, theirs = (
        fields.start(origins, inputs[0]) if inputs else None,
        fields.start(origins, labels),
    )
    found = parted_orders(origins, ours, theirs, fields.datasets()) if ours and theirs else []
    is_shown = any(reordering.sign for reordering in found)
    return Parting(reorderings=tuple(found if is_shown else lone_reorderings(origins) or found))


def held_out_marks(course: Course, lessons: list[Lesson]) -> Marks | None:
    """Of a copy, on samples that it has not seen. The program's own model may know all by heart."""
    parting, lessons = parting_of(course), list(dict.fromkeys([*course.early, *lessons]))
    updates = affordable_updates(lessons[-1])
    usual = max(map(_shapes, lessons), key=[*map(_shapes, lessons)].count)
    alike = [lesson for lesson in lessons if _shapes(lesson) == usual]
    pattern, inputs = alike[0], _varying(alike[0])
    if parting.may_be_meant or not (updates and course.recipe and course.rates and inputs):
        return None
    size = inputs[0].shape[0]
    if not (pattern.goal and pattern.goal.pairs[0][1].shape[:1] == (size,)):
        return None
    columns = {
        id(value.ref): torch.cat([lesson.batch[id(lesson.given[n].ref)] for lesson in alike])
        for n, value in enumerate(pattern.given)
        if value.shape[:1] == (size,)
    }
    hashes = _hashes(columns[id(inputs[0].ref)][:_COMPARED_ROWS])
    distinct = list({key: row for row, key in enumerate(hashes)}.values())
    has_sign = any(reordering.sign for reordering in parting.reorderings)
    if len(distinct) < (_FEWEST_WITH_A_SIGN if has_sign else _FEWEST_SAMPLES):
        return None

    def dealt(rows: list[int]) -> list[Lesson]:
        filled = [rows[n % len(rows)] for n in range(len(rows) + -len(rows) % size)]
        batches = (filled[at : at + size] for at in range(0, len(filled), size))
        return [pattern.on({key: part[at] for key, part in columns.items()}) for at in batches]

    taught, scored = split(distinct)
    rates = trends.stretched(course.rates, min(updates, max(course.history.step, updates // 4)))
    marks = marks_of(dealt(scored), course.recipe.train(course.first, dealt(taught), rates))
    rows = len(marks.target) * len(scored) // (len(scored) + -len(scored) % size)
    return marks._replace(predicted=marks.predicted[:rows], target=marks.target[:rows])


def repeats_in(lessons: Iterable[Lesson]) -> tuple[int, int]:
    """How many inputs came twice, and how many of those with another target."""
    known: dict[int, int] = {}
    repeats = changed = 0
    for lesson in lessons:
        if lesson.goal and len(known) < _COMPARED_ROWS and (inputs := _varying(lesson)):
            given = lesson.batch[id(inputs[0].ref)]
            target = lesson.batch.get(id(lesson.goal.pairs[0][1].ref))
            if target is not None and target.shape[:1] == given.shape[:1]:
                for row, label in zip(_hashes(given), _hashes(target), strict=True):
                    repeats += row in known
                    changed += known.setdefault(row, label) != label
    return repeats, changed


def _shapes(lesson: Lesson) -> tuple[object, ...]:
    return tuple(value.shape for value in lesson.given)


def _varying(lesson: Lesson) -> list[Value]:
    targets = [target for _, target in lesson.goal.pairs] if lesson.goal else []
    return [
        v
        for v in lesson.given
        if v not in targets and any(v in each.operation.operands for each in lesson.layers)
    ]


def _hashes(tensor: Tensor) -> list[int]:
    rows = tensor.reshape(len(tensor), -1)
    return [hash(tuple(row)) for row in rows[:, :: rows.shape[1] // 256 | 1].tolist()]
