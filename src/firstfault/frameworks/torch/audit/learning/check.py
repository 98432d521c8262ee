"""Notices the symptoms, asks for the traces that they need, and says when to look for the cause.

A healthy training keeps its first four lessons, and runs one of a later step once.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from firstfault.findings import Finding, Severity
from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step
from firstfault.frameworks.torch.audit.learning import measured
from firstfault.frameworks.torch.audit.learning.copies import affordable_updates, marks_of
from firstfault.frameworks.torch.audit.learning.course import (
    EARLY_LESSONS,
    MOST_LESSON_BYTES,
    Course,
    size_of,
)
from firstfault.frameworks.torch.audit.learning.fields import Fields
from firstfault.frameworks.torch.audit.learning.goals import Marks
from firstfault.frameworks.torch.audit.learning.lesson import Lesson, apart
from firstfault.frameworks.torch.audit.learning.order import Order
from firstfault.frameworks.torch.audit.schedules import Schedules
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.replay.running import Unfit
from firstfault.frameworks.torch.trace.graph import Trace
from firstfault.observations.learning import Parting
from firstfault.training.history import History
from firstfault.training.learning import trends
from firstfault.training.learning.spikes import Jump, Outlier
from firstfault.training.trials import CannotTry
from firstfault.watched import events

_OF_CHANCE = ("learning/rate", "learning/input-scale", "learning/dead-units")
_LABELS, _ORDER = "learning/unrelated-labels", "learning/batch-order"
_ZEROS, _RANGE = "learning/zero-start", "learning/output-range"
_OF_SPIKES = ("learning/bad-batch", "learning/restart")
_EXPLAINING = ("nonfinite/", "ineffective/", "misuse/", "leak/")

_SETTLING = 12  # Updates. A chain of layers that start at zero wakes one layer per update.
_FIRST_LOOK = 24  # Most models have left chance by the audit after so many updates.
_PATIENCE, _LONG_PATIENCE = 256, 1024  # Updates at chance before a cause is tried; a choice.
_LESSONS, _FEWEST_LESSONS = 32, 8  # A quarter is held out, and gives a loss to a few percent.
_SLOW = 0.3  # Of chance, at the first look. Learning by heart takes longer than a true relation.
_FEWEST_ROWS = 128  # Of targets. With fewer, chance itself is not known.
_MOST_COURSES = 4  # That are kept, and that gather lessons for one line; a cap for a sweep.


@dataclass(eq=False)
class _Case:
    """The open questions about one course."""

    course: Course
    order: Order
    stalled: set[int] | None = None  # Keys of the weights that have had no gradient but 0.
    may_be_out_of_reach: bool = True
    next_range_look: int = _SETTLING
    bar: float = 0.0  # Chance, in the units of the program's loss.
    lessons: list[Lesson] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)
    is_gathering: bool = False
    next_look: float = _FIRST_LOOK
    next_judgement: float = _PATIENCE


class Learning(Check):
    rules = (*_OF_CHANCE, _LABELS, _ORDER, _ZEROS, _RANGE, *_OF_SPIKES)

    def __init__(self, audit: AuditContext, schedules: Schedules) -> None:
        super().__init__(audit)
        self._schedules = schedules
        self._cases: list[_Case] = []
        self._scores: list[Score] = []
        self._found: list[Finding] = []
        self._checked: set[str] = set()  # Both are told once the sandbox has been left.
        self._gatherings: Counter[object] = Counter()  # By the line that made the optimizer.
        self._rates: dict[object, set[float | None]] = {}  # Likewise.

    def on_score(self, trace: Trace, score: Score) -> None:
        if score.is_loss:
            self._scores.append(replace(score, prediction=None))  # Which may be large.

    def before_update(self, step: Step) -> None:
        if (case := self._case_of(step.history)) is None:
            if step.update.step:
                return
            case = self._begin(step)
        course = case.course
        course.note_rates()
        if schedule := self._schedules.of(step.history):
            course.scheduled_at, course.schedule_kind = schedule.created_at, schedule.kind
        stalled = {id(weakref.ref(p)) for p in step.parameters if step.norms.get(id(p)) == 0}
        case.stalled = stalled if case.stalled is None else case.stalled & stalled
        if self._is_open(case):
            self._measure(case)
            if step.update.step >= case.next_judgement or course.outlier:
                self._judge(case, is_over=False)

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        scores, self._scores = self._scores, []
        case = self._case_of(step.history) if step else None
        if step is None or case is None or case.course.is_explained:
            return
        course, number = case.course, step.update.step
        is_early = number < EARLY_LESSONS
        if not (is_early or self._wants_lesson(case, number)):
            return
        try:
            lesson = Lesson(trace, scores, number, is_scaled=step.update.recorded.scaled)
        except Unfit:
            case.is_gathering, case.order.next_look, case.next_look = False, None, 2 * number
            return
        lesson.loss, lesson.site = step.update.summary.loss, step.update.site
        if is_early:
            course.keep_early(lesson, Fields(lesson, self.program.loaders))
            if course.early and course.pattern.goal:
                is_weighted = any(s.weights is not None for s in scores)  # Perhaps by rewards.
                course.history.has_targets = not (course.pattern.is_drawn or is_weighted)
                self.audit.checked(*_OF_SPIKES)
                trends.watch_for_spikes(course.history, is_resumed=course.is_resumed)
            self.audit.checked(_ZEROS)
        if lesson.goal and not lesson.is_drawn and course.is_small:
            self._take(case, lesson)
        elif number:
            case.is_gathering, case.order.next_look, case.next_look = False, None, 2 * number

    def after_update(self, update: Update) -> None:
        case = self._case_of(update.history)
        if case is None or not self._is_open(case) or not case.course.is_small:
            return
        number = update.step + 1
        is_next = case.is_gathering or self.audit.schedule.goes_on
        if is_next and self._wants_lesson(case, number):
            self.audit.trace_after(0)
        elif case.order.next_look is not None:
            self.audit.trace_after(case.order.next_look - number)

    def on_spike(self, update: Update, loss: float) -> Finding | None:
        """Returns the finding if the batch is to blame, and the update is to be dropped."""
        from firstfault.frameworks.torch.audit.learning import spikes

        case = self._case_of(update.history)
        if case is None or not (case.course.early and case.course.pattern.goal):
            return None

        def cross() -> Outlier | Jump | None:
            found = None
            with self._trying(case):
                found = spikes.cross(case.course, loss, update.history.ceiling)
            if isinstance(found, Jump):
                case.next_judgement = min(case.next_judgement, found.step + _PATIENCE)
            return found

        return case.course.on_spike(loss, cross)

    def chance(self, history: History) -> float | None:
        """What a constant scores on the first batches."""
        case, found = self._case_of(history), None
        if case and case.course.early and case.course.pattern.goal:
            with self._trying(case):
                found = Marks.joined([lesson.blank_marks() for lesson in case.course.early]).chance
        return found

    def on_rest(self) -> None:
        self._scores = []

    def finish(self) -> None:
        for case in self._cases:
            if case.course.early and not case.course.history.ruined:
                case.course.note_rates()
                self._judge(case, is_over=True)

    def forget_tensors(self) -> None:
        for case in self._cases:
            case.course.history.ceiling = case.course.history.next_ceiling = math.inf
        self._cases, self._scores = [], []

    def _case_of(self, history: History) -> _Case | None:
        return next((case for case in self._cases if case.course.history is history), None)

    def _begin(self, step: Step) -> _Case:
        course = Course(self.audit, step)
        case = _Case(course, Order(course))
        self._rates.setdefault(step.history.created_at, set()).add(course.given_rate)
        for earlier in self._cases:
            past = earlier.course
            course.carries_on |= not {*map(id, past.refs)}.isdisjoint(map(id, course.refs))
            if past.shapes == course.shapes and past.history.summaries:
                course.earlier_rate = past.history.summaries[-1].rate
        if len(self._cases) >= _MOST_COURSES:
            self._judge(self._cases.pop(0), is_over=True)
        self._cases.append(case)
        return case

    def _is_open(self, case: _Case) -> bool:
        """One finding per cause: another rule may have named it."""
        course = case.course
        for key, finding in self.run.reporter.published.items():
            is_alarm = finding.severity is not Severity.NOTE and key not in course.known_findings
            if is_alarm and finding.rule.startswith(_EXPLAINING) and course.is_current(self.run):
                course.is_explained = True
        course.is_explained |= course.history.is_diagnosed
        if course.is_explained:
            case.lessons, case.marks, case.is_gathering = [], [], False
        return bool(course.early) and not course.is_explained

    def _wants_lesson(self, case: _Case, number: int) -> bool:
        course = case.course
        if not (course.is_small and course.pattern.goal) or course.pattern.is_drawn:
            return False
        if case.is_gathering or number >= (case.order.next_look or math.inf):
            return True
        is_high = (trends.level(course.history) or 0) >= trends.AT_CHANCE * case.bar
        is_free = not case.lessons and self._gatherings[course.history.created_at] < _MOST_COURSES
        return number >= case.next_look and is_high and is_free and course.may_read

    def _take(self, case: _Case, lesson: Lesson) -> None:
        course, order, number = case.course, case.order, lesson.step
        if not (course.is_at_hand or number >= EARLY_LESSONS):
            return
        with self._trying(case, lesson):
            if number < EARLY_LESSONS:
                lesson.prepare()
            else:
                lesson.shed()
            if order.next_look is not None and number >= order.next_look:
                self._checked.add(_ORDER)
                order.add(lesson)
                course.in_one_pass = self.run.epochs.number == 0
            if order.next_look is None and not order.is_suspect and number >= case.next_look:
                self._gather(case, lesson)

    def _gather(self, case: _Case, lesson: Lesson) -> None:
        was_gathering, case.is_gathering = case.is_gathering, False
        if not was_gathering:
            case.next_look = lesson.step + lesson.step // 2
            if case.lessons:
                return
            from firstfault.frameworks.torch.audit.learning.stuck import has_a_question

            if not has_a_question(case.course):
                case.next_look = math.inf
                return
        marks = lesson.check(lesson.live_weights()).marks
        assert marks
        self._checked.update(_OF_CHANCE, [_LABELS])
        lessons, parts = [*case.lessons, lesson], [*case.marks, marks]
        pooled = Marks.joined(parts)
        figure, chance = pooled.figure, pooled.chance
        is_stuck = figure >= trends.AT_CHANCE * chance
        if not (figure > 0 and (is_stuck or self._may_learn_by_heart(case, figure, chance))):
            unit = sum(kept.loss or 0 for kept in lessons) / len(lessons) / (figure or math.inf)
            case.lessons, case.marks, case.bar = [], [], chance * unit
            return
        case.lessons, case.marks = lessons, parts
        self._gatherings[case.course.history.created_at] += len(lessons) == _FEWEST_LESSONS
        case.is_gathering = len(lessons) < _LESSONS and size_of(lessons, parts) < MOST_LESSON_BYTES
        case.next_look = lesson.step if case.is_gathering else 2 * lesson.step
        if len(lessons) >= _FEWEST_LESSONS:
            case.course.take_weights(lesson)
            case.next_judgement = min(case.next_judgement, max(_PATIENCE, lesson.step))

    def _may_learn_by_heart(self, case: _Case, figure: float, chance: float) -> bool:
        """A loss that falls proves no relation, so a line that could have parted them is tried."""
        if not (case.lessons or figure >= _SLOW * chance) or case.course.history.had_a_copy:
            return False
        return bool(affordable_updates(case.course.pattern) and _parting(case.course))

    def _judge_short_run(self, case: _Case) -> None:
        """It has only its first lessons. They are enough to doubt its labels."""
        from firstfault.frameworks.torch.audit.learning.stuck import Inquiry

        course = case.course
        with self._trying(case):
            course.take_weights(course.pattern)
            marks = [marks_of([lesson], course.first) for lesson in course.early]
            self._say(case, Inquiry(course, course.early, marks).labels())

    def _measure(self, case: _Case) -> None:
        """What needs the program's own weights."""
        course = case.course
        number = course.history.step
        if case.stalled and number >= _SETTLING and any(course.rates or [1]):
            stalled, case.stalled = case.stalled, set()
            with self._trying(case, rules=[_ZEROS]):
                self._say(case, measured.zero_start(course, self.program.parameters, stalled))
        if number >= trends.RECENT and case.course.parting is None and _is_flat(course):
            _parting(course)  # While the program's variables are still there.
        if case.may_be_out_of_reach and course.early and number >= case.next_range_look:
            case.may_be_out_of_reach = measured.is_bounded(course.pattern)
            case.next_range_look = number + number // 2
            if course.pattern.goal:
                self.audit.checked(_RANGE)
            if case.may_be_out_of_reach and course.may_read:
                case.may_be_out_of_reach = False
                with self._trying(case, rules=[_RANGE]):
                    case.may_be_out_of_reach, found = measured.out_of_reach(course)
                    self._say(case, found)
        if len(case.lessons) >= _FEWEST_LESSONS and not case.is_gathering:
            with self._trying(case):
                course.take_weights(case.lessons[0])

    def _judge(self, case: _Case, *, is_over: bool) -> None:
        course = case.course
        number = course.history.step
        course.follow_outlier(is_over=is_over)
        if not self._is_open(case) or not (is_over or number >= case.next_judgement):
            return
        is_late = is_over or number >= _LONG_PATIENCE
        is_first, case.next_judgement = (
            not course.was_tried,
            math.inf if is_late else _LONG_PATIENCE,
        )
        if course.jump:
            from firstfault.frameworks.torch.audit.learning.spikes import restart

            with self._trying(case, rules=_OF_SPIKES[1:]):
                if not self._is_swept(course):
                    self._say(case, restart(course, is_over=is_over))
        if case.order.is_suspect and self._is_open(case):
            with self._trying(case, *case.order.lessons, rules=[_ORDER]):
                self._say(case, case.order.judge())
        rows = sum(len(marks.target) for marks in case.marks)
        has_lessons = len(case.lessons) >= _FEWEST_LESSONS and rows >= _FEWEST_ROWS
        # Where the sum has fallen, one loss at chance may be a hard task beside an easy one.
        if course.early and (goal := course.pattern.goal) and goal.is_one_of_several:
            has_lessons &= not trends.has_fallen(course.history)
        if has_lessons and self._is_open(case) and not trends.is_range_test(course.history):
            from firstfault.frameworks.torch.audit.learning.stuck import Inquiry

            course.was_tried, is_swept = True, self._is_swept(course)
            with self._trying(case, *case.lessons, rules=_OF_CHANCE):
                inquiry = Inquiry(course, case.lessons, case.marks)
                found = inquiry.early_causes(is_swept=is_swept) if is_first else None
                self._say(
                    case, found or (inquiry.late_causes(is_swept=is_swept) if is_late else None)
                )
                course.history.had_a_copy = inquiry.can_train
                if not inquiry.can_train:
                    raise Unfit("a copy would be too dear to train")
            if is_late:
                case.lessons, case.marks, case.is_gathering = [], [], False
        elif is_over and is_first and self._is_open(case) and course.parting and _is_flat(course):
            self._judge_short_run(case)

    def _is_swept(self, course: Course) -> bool:
        return len(self._rates.get(course.history.created_at, ())) > 1 or course.is_swept()

    def _say(self, case: _Case, finding: Finding | None) -> None:
        """Once the sandbox has been left: nothing is written in there."""
        if finding:
            self._found.append(finding)
            case.course.is_explained |= finding.severity is not Severity.NOTE

    @contextmanager
    def _trying(
        self, case: _Case, *lessons: Lesson, rules: tuple[str, ...] | list[str] = ()
    ) -> Iterator[None]:
        try:
            with apart([*case.course.early, *lessons]):
                yield
        except CannotTry:
            case.is_gathering = False
            for rule in () if case.course.is_explained else rules:
                self.run.process.channel.send(events.Inconclusive(rule))
        self.audit.checked(*self._checked)
        while self._found:
            self.audit.say(finding := self._found.pop())
            if finding.severity is not Severity.NOTE:
                case.course.history.is_diagnosed = True


def _is_flat(course: Course) -> bool:
    history = course.history
    return course.is_small and history.has_targets and not trends.has_fallen(history)


def _parting(course: Course) -> Parting:
    from firstfault.frameworks.torch.audit.learning.pairing import parting_of

    return parting_of(course)
