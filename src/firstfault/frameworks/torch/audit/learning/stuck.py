"""A model that scores no better than a constant: gather lessons, then try each cause on a copy."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.torch.audit.learning import pairing
from firstfault.frameworks.torch.audit.learning.copies import affordable_updates, marks_of, split
from firstfault.frameworks.torch.audit.learning.course import EARLY_LESSONS, Course
from firstfault.frameworks.torch.audit.learning.goals import Kind, Marks
from firstfault.frameworks.torch.audit.learning.lesson import Layer, Lesson, Tensors
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.base.units import idle_share
from firstfault.frameworks.torch.trace.script import Value
from firstfault.observations.learning import (
    BadRate,
    BadStart,
    IdleLayer,
    RawInputs,
    Stuck,
    Trial,
    UnrelatedLabels,
)
from firstfault.rules.learning import stuck as judges
from firstfault.training.learning import lines, trends
from firstfault.watched import sites

_CURED = 0.8  # Of the best of chance, the program and the control. Noise is a few percent.
_IDLE = 0.7  # Of a layer's units. A healthy ReLU layer has up to half that never fire.
_RAW = 8.0  # The size of inputs. Standardised ones stay below 5.
_FAINT = 0.02  # Their spread.
_ODD_START = 5.0  # Times PyTorch's own spread. The usual schemes lie within 2.5 times of it.
_UNMOVED, _MOVED = 0.05, 0.3  # Of a matrix's norm. One that learns moves by a tenth or more.
_LOWER = (0.1, 0.01, 0.001)  # Times the rate.
_HIGHER = 100  # At least: a rate that is merely slow may be meant.
_UNRELATED = 1.08  # Against other samples' labels, a model that has learnt anything does worse.
_BY_HEART = 0.5  # Of chance. Even unrelated labels are slowly learnt by heart.
_SIGMAS, _NO_BETTER = 2.5, 0.95  # For a copy, which has few samples to be scored on.


def has_a_question(course: Course) -> bool:
    """Lessons cost a forward pass each. They serve a copy, or a doubt about the labels."""
    return bool(affordable_updates(course.pattern) or pairing.parting_of(course))


class Inquiry:
    """Run its methods `apart`."""

    def __init__(self, course: Course, lessons: list[Lesson], marks: list[Marks]) -> None:
        self._course, self._lessons, self._parts = course, lessons, marks
        self._marks = Marks.joined(marks)
        self._updates = affordable_updates(lessons[0]) if course.recipe and course.rates else 0
        # The program's loss may be a sum, or a share of an accumulation.
        unit = statistics.mean(lesson.loss or 0 for lesson in lessons) / (self._marks.figure or 1)
        self._chance = self._marks.chance
        self._figure = (trends.level(course.history) or 0) / (unit or math.inf)

    @property
    def can_train(self) -> bool:
        return bool(self._updates)

    def early_causes(self, *, is_swept: bool) -> Finding | None:
        """Those that no further training mends."""
        if not (self._updates and self._figure >= trends.AT_CHANCE * self._chance > 0):
            return None
        return self._inputs() or self._start() or (None if is_swept else self._high_rate())

    def late_causes(self, *, is_swept: bool) -> Finding | None:
        """Those that look like a long plateau."""
        is_stuck = self._figure >= trends.AT_CHANCE * self._chance > 0
        found = self._low_rate() if is_stuck and self._updates and not is_swept else None
        return found or self.labels()

    def _inputs(self) -> Finding | None:
        first = self._lessons[0]
        for place, (value, layer) in enumerate(_inputs_of(first)):
            own = [[*_inputs_of(lesson)][place : place + 1] for lesson in self._lessons]
            keys = [id(found[0][0].ref) for found in own if found]
            if len(keys) < len(own):
                continue
            given = [lesson.batch[key] for lesson, key in zip(self._lessons, keys, strict=True)]
            is_table = len(value.shape) <= 3 and layer.operation.function.name != "conv1d"
            rows = torch.cat([t.float().reshape(-1, t.shape[-1] if is_table else 1) for t in given])
            mean, spread, size = rows.mean(0), rows.std(0), rows.square().mean(0).sqrt()
            if float(spread.max()) >= _FAINT and float(size.max()) <= _RAW:
                continue
            spread = torch.where(spread > 0, spread, 1)
            scaled = [
                lesson.on({key: ((tensor - mean) / spread).to(tensor.dtype)})
                for lesson, key, tensor in zip(self._lessons, keys, given, strict=True)
            ]
            pattern = [*_inputs_of(self._course.pattern)][place : place + 1]
            if pattern and (trial := self._cure(self._copy(lessons=scaled))):
                column = int(size.argmax())
                is_odd_one = float(size.min()) * _RAW < float(size.max()) and len(value.shape) == 2
                shown = rows[:, column] if is_odd_one else rows
                seen = RawInputs(
                    stuck=self._stuck,
                    field=self._course.field(pattern[0][0]),
                    module=self._course.labels.get(id(layer.module)),
                    low=float(shown.min()),
                    high=float(shown.max()),
                    column=column if is_odd_one else None,
                    trial=trial,
                )
                return judges.judge_inputs(seen)
        return None

    def _start(self) -> Finding | None:
        course, odd = self._course, dict[int, float]()
        first, generator = course.first, torch.Generator().manual_seed(0)
        for layer in () if course.loaded_at else self._lessons[0].layers:
            if layer.operation.function.name in Ops.DENSE_LAYER:
                is_transposed = layer.operation.function.name in ("matmul", "mm")
                shape = layer.matrix.shape
                usual = (3 * (shape[-2] if is_transposed else math.prod(shape[1:]))) ** -0.5
                keys = (id(value.ref) for value in layer.operation.operands if value.needs_grad)
                odd |= {key: usual for key in keys if key in first and _is_odd(first[key], usual)}
        if not odd:
            return None
        fresh = {
            key: (usual * torch.randn(first[key].shape, generator=generator, device="cpu")).to(
                first[key]
            )
            for key, usual in odd.items()
        }
        if not (trial := self._cure(self._copy(start=first | fresh))):
            return None
        key = next(iter(odd))
        seen = BadStart(
            stuck=self._stuck,
            names=tuple(course.labels[key] for key in odd),
            mean=float(first[key].float().mean()),
            spread=float(first[key].float().std(correction=0)),
            usual_spread=odd[key],
            written=course.initialiser(key),
            trial=trial,
        )
        return judges.judge_start(seen)

    def _high_rate(self) -> Finding | None:
        if self._moved < _MOVED or not self._shows_damage:
            return None
        figures: dict[float, float] = {}
        for factor in _LOWER:
            figures[factor] = self._copy(factor=factor)
            if figures[factor] > min(figures.values()) and self._is_cured(min(figures.values())):
                break
        return self._rate(figures)

    def _low_rate(self) -> Finding | None:
        if self._moved > _UNMOVED or trends.is_rising(self._course.history):
            return None
        # A weight moves in proportion to the rate, unless rounding hides it.
        wanted = _MOVED / self._moved if self._moved else 1e-3 / (max(self._course.rates) or 1)
        least = max(_HIGHER, 10 ** round(math.log10(wanted) - 0.5))
        return self._rate({f: self._copy(factor=f) for f in (least, 10 * least, 100 * least)})

    def _rate(self, figures: dict[float, float]) -> Finding | None:
        course, factor = self._course, min(figures, key=figures.__getitem__)
        if not (trial := self._cure(figures[factor])) or not course.given_rate:
            return None
        trail = lines.rate_trail(course.origins(), course.history.created_at)
        seen = BadRate(
            stuck=self._stuck,
            optimizer=course.history.optimizer or "The optimizer",
            rate=max(course.rates),
            given=course.given_rate,
            better=max(course.rates) * factor,
            moved=self._moved,
            trial=trial,
            trail=tuple(spot.link() for spot in trail),
            scheduled_at=course.scheduled_at,
            factor_at=lines.factor_at(course.origins(), course.scheduled_at),
        )
        return judges.judge_rate(seen)

    def labels(self) -> Finding | None:
        course, marks = self._course, self._marks
        if not (self._chance > 0 and (parting := pairing.parting_of(course))):
            return None
        crossed, _ = marks.crossed()
        is_plain = crossed <= _UNRELATED * marks.figure and self._figure >= _BY_HEART * self._chance
        # Lessons of the first updates say nothing of what the model learnt later.
        if is_of_a_copy := not is_plain or self._lessons[-1].step < EARLY_LESSONS:
            if (held_out := pairing.held_out_marks(course, self._lessons)) is None:
                return None
            marks, (crossed, noise) = held_out, held_out.crossed()
            is_near = crossed - marks.figure <= _SIGMAS * noise
            if not (is_near and marks.figure >= _NO_BETTER * marks.chance):
                return None
        seen = UnrelatedLabels(
            stuck=self._stuck,
            figure=marks.figure,
            crossed=crossed,
            is_of_a_copy=is_of_a_copy,
            repeats=pairing.repeats_in(dict.fromkeys([*course.early, *self._lessons])),
            parting=parting,
        )
        return judges.judge_labels(seen)

    def _copy(
        self, lessons: list[Lesson] | None = None, start: Tensors | None = None, factor: float = 1
    ) -> float:
        course = self._course
        assert course.recipe
        taught, scored = split(lessons or self._lessons)
        rates = [factor * rate for rate in trends.stretched(course.rates, self._updates)]
        figure = marks_of(scored, course.recipe.train(start or course.first, taught, rates)).figure
        return figure if math.isfinite(figure) else math.inf

    @cached_property
    def _control(self) -> float:
        return self._copy()

    @cached_property
    def _held_out_chance(self) -> float:
        return Marks.joined(split(self._parts)[1]).chance

    def _is_cured(self, figure: float) -> bool:
        return figure <= _CURED * min(self._held_out_chance, self._figure)

    def _cure(self, figure: float) -> Trial | None:
        if self._is_cured(figure) and figure <= _CURED * self._control:
            return Trial(self._updates, self._control, figure, self._held_out_chance)
        return None

    @cached_property
    def _moved(self) -> float:
        """The matrix that moved most, as a share of its first norm."""
        first, now = self._course.first, self._course.weights
        sizes = {key: float(w.float().norm()) for key, w in first.items() if w.dim() > 1}
        shares = (
            float((now[k] - first[k]).float().norm()) / size for k, size in sizes.items() if size
        )
        return max(shares, default=0.0)

    @property
    def _shows_damage(self) -> bool:
        """Without any, labels that are hard to learn would cost three copies for nothing."""
        return bool(self._idle) or self._moved > 1 or self._figure > self._chance / trends.AT_CHANCE

    @cached_property
    def _stuck(self) -> Stuck:
        course, marks, same = self._course, self._parts[-1], None
        if marks.kind is Kind.CLASSES:
            answers = marks_of(self._lessons[-4:], course.weights).predicted.argmax(1)
            same = float(answers.bincount().max()) / len(answers)
        goal = course.pattern.goal
        return Stuck(
            step=course.history.step,
            figure=self._figure,
            chance=self._chance,
            same_answer=same,
            idle=self._idle and self._dated(self._idle),
            loss_at=sites.location_of(goal.site) if goal else None,
            created_at=course.created_at,
        )

    @cached_property
    def _idle(self) -> IdleLayer | None:
        """The first of the layers that are idlest."""
        now, then = (self._shares(w) for w in (self._course.weights, self._course.first))
        if not now or max(now.values()) < _IDLE:
            return None
        lesson = self._lessons[0]
        number = next(n for n, share in now.items() if share >= max(now.values()) - 0.02)
        op = next(op for op in lesson.operations if op.number == number)
        before = [layer for layer in lesson.layers if layer.operation.number < number]
        module = self._course.labels.get(id(before[-1].module)) if before else None
        self._idle_number = number
        return IdleLayer(module, op.function.name.rstrip("_"), now[number], then[number])

    def _dated(self, idle: IdleLayer) -> IdleLayer:
        """By the shares that the audits saw."""
        half = (idle.first_share + idle.share) / 2
        seen = (
            lesson.step
            for lesson in [*self._course.early, *self._lessons]
            if float(lesson.idle.get(self._idle_place, 0)) >= half
        )
        return idle if idle.first_share >= _IDLE else idle._replace(update=next(seen, None))

    @property
    def _idle_place(self) -> int:
        numbers = [op.number for op in self._lessons[0].operations]
        return numbers.index(self._idle_number)

    def _shares(self, weights: Tensors) -> dict[int, float]:
        lesson = self._lessons[0]
        last = lesson.goal.bound.operation if lesson.goal and lesson.goal.bound else None
        units = [op for op in lesson.operations if op.function.name in Ops.UNITS and op is not last]
        seen = lesson.run(weights, units).seen
        shares = {op.number: idle_share(op.function.name, seen[op.number]) for op in units}
        return {number: float(share) for number, share in shares.items() if share is not None}


def _inputs_of(lesson: Lesson) -> Iterator[tuple[Value, Layer]]:
    """Real numbers from the data that go straight into a layer."""
    for value in lesson.given:
        layer = next((each for each in lesson.layers if value in each.operation.operands), None)
        if layer and value.dtype.is_floating_point and len(value.shape) > 1:
            yield value, layer


def _is_odd(weight: Tensor, usual: float) -> bool:
    size = float(weight.float().square().mean().sqrt())
    if weight.dim() < 2:
        return size > max(0.5, _ODD_START * usual)
    spread = float(weight.float().std(correction=0))
    return size > _ODD_START * usual or spread < usual / _ODD_START
