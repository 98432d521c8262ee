"""A finite spike: run the steps before it again, to see whether batch or weights are to blame."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import paddle

from firstfault.findings import Finding, Location
from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Step
from firstfault.frameworks.paddle.audit.lesson import Lesson, chance_of
from firstfault.frameworks.paddle.audit.schedules import Schedules
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.record.tape import Slot
from firstfault.observations.common import Sample
from firstfault.observations.learning import BadBatch, Field
from firstfault.rules.learning.spikes import judge_restart
from firstfault.training import elements
from firstfault.training.history import History
from firstfault.training.learning import lines, spikes, trends
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap
from firstfault.watched.origins import Origins

_EXAMINED_UPDATES = 2  # The first step's tape may hold the making of the data too.
_MOST_TRAININGS = 4  # A cap for a sweep.


@dataclass
class _Jump(spikes.Jump):
    crossed: spikes.Crossed


class _Training(spikes.Training):
    def __init__(self, audit: AuditContext, step: Step) -> None:
        super().__init__(audit, step.history, began_empty=not private.has_state(step.optimizer))
        self.shapes = [parameter.shape for parameter in step.parameters]
        self.trains: IdentityMap[bool] = IdentityMap()
        for parameter in step.parameters:
            self.trains.put(parameter, True)
        writes = filter(None, map(audit.program.last_write, step.parameters))
        loads = [call.site for call in writes if call.op == audit.framework.dialect.loading_write]
        self._loaded_at = loads[0] if 2 * len(loads) > len(self.shapes) else None
        self.is_judged = False

    @property
    def loaded_at(self) -> Location | None:
        return sites.location_of(self._loaded_at)

    def origins(self) -> Origins:
        return lines.origins_at([self.history.updated_at, self.history.created_at])


class Spikes(Check):
    rules = ("learning/bad-batch", "learning/restart")

    def __init__(self, audit: AuditContext, schedules: Schedules) -> None:
        super().__init__(audit)
        self._schedules = schedules
        self._trainings: list[_Training] = []

    def before_update(self, step: Step) -> None:
        training = self._training_of(step.history) if step.update.step else self._begin(step)
        if training is None:
            return
        history = training.history
        if schedule := self._schedules.of(history):
            training.scheduled_at, training.schedule_kind = schedule.created_at, schedule.kind
        if history.step < _EXAMINED_UPDATES and step.passes and step.update.is_whole:
            lesson = Lesson(self.audit.recorder, step.passes)
            is_own = all(w.stop_gradient or training.trains.get(w) for w in lesson.weights)
            history.has_targets = bool(lesson.goals) and is_own and not lesson.is_drawn
            if lesson.goals and is_own:
                self.audit.checked(*self.rules)
                trends.watch_for_spikes(history, is_resumed=training.is_resumed)
        self._judge(training, is_over=False)

    def on_spike(self, update: Update, loss: float) -> Finding | None:
        training = self._training_of(update.history)
        if training is None or not (update.is_whole and update.history.is_small):
            return None
        return training.on_spike(loss, lambda: self._cross(training, update, loss))

    def finish(self) -> None:
        for training in self._trainings:
            if not training.history.ruined:
                self._judge(training, is_over=True)

    def latest_lessons(self, history: History) -> list[Lesson]:
        """Those of its finished steps that are still on the tape, the oldest first."""
        recorder, training = self.audit.recorder, self._training_of(history)
        over = (segment.passes for segment in list(recorder.tape.segments)[:-1])
        lessons = [Lesson(recorder, passes) for passes in over if passes]
        own = [
            lesson
            for lesson in lessons
            if training and lesson.goals and any(map(training.trains.get, lesson.weights))
        ]
        return own[-history.step :] if own and own[-1] is lessons[-1] else []

    def _training_of(self, history: History) -> _Training | None:
        return next((one for one in self._trainings if one.history is history), None)

    def _begin(self, step: Step) -> _Training:
        training = _Training(self.audit, step)
        for past in self._trainings:
            training.carries_on |= any(map(past.trains.get, step.parameters))
            if past.shapes == training.shapes and past.history.summaries:
                training.earlier_rate = past.history.summaries[-1].rate
        if len(self._trainings) >= _MOST_TRAININGS:
            self._judge(self._trainings.pop(0), is_over=True)
        self._trainings.append(training)
        return training

    def _judge(self, training: _Training, *, is_over: bool) -> None:
        history, jump = training.history, training.jump
        if training.follow_outlier(is_over=is_over) or not isinstance(jump, _Jump):
            return
        is_due = is_over or history.step >= jump.step + trends.RESUMING
        if is_due and not training.is_judged:
            pasts = (one.history for one in self._trainings)
            rates = {past.first_rate for past in pasts if past.created_at is history.created_at}
            if not (len(rates) > 1 or training.is_swept()):
                seen = training.restart(lambda: jump.crossed, is_over=is_over)
                training.is_judged = self.audit.say(judge_restart(seen) if seen else None)

    def _cross(
        self, training: _Training, update: Update, loss: float
    ) -> spikes.Outlier | _Jump | None:
        history = training.history
        earlier = self.latest_lessons(history)
        present = Lesson(self.audit.recorder, update.passes)
        if not (earlier and present.goals and spikes.is_reproduced(loss, present.loss())):
            return None
        again = [lesson.loss() for lesson in earlier]
        if min(again) <= history.ceiling / 2:
            return self._outlier(present, earlier, history, loss, min(again))
        # The same batch as then, so only the weights can have made it worse.
        then = history.summaries[-1 - len(earlier)]
        if not (then.loss and again[0] >= trends.JUMP * then.loss):
            return None
        is_at_start = training.is_resumed and history.step < trends.RESUMING
        usual = history.first_loss if is_at_start else trends.level(history, 2 * trends.RECENT)
        chance = chance_of([*earlier, present]) or 0.0
        crossed = spikes.Crossed(then.loss, again[0], chance, usual or then.loss)
        return _Jump(0 if is_at_start else then.step, crossed)

    def _outlier(
        self,
        present: Lesson,
        earlier: list[Lesson],
        history: History,
        loss: float,
        on_others: float,
    ) -> spikes.Outlier | None:
        batches = [lesson.batch() or [] for lesson in (present, *earlier)]
        for slot, *tensors in zip(present.given, *batches, strict=False):
            arrays = [values.array(tensor) for tensor in tensors]
            if any(array is None or not (array.ndim and array.size) for array in arrays):
                continue
            rows = [array.reshape(len(array), -1) for array in arrays]
            middle = float(paddle.concat([t.flatten().astype("float32") for t in tensors]).median())
            far = [abs(part - middle).max(1) for part in rows]
            usual = spikes.usual_distance([float(one) for part in far for one in part])
            if not usual or not (is_bad := far[0] > usual).any():
                continue
            ordinary = [part[own <= usual] for part, own in zip(rows, far, strict=True)]
            donors = (
                part[0] for part in ordinary if len(part) and part.shape[1] == rows[0].shape[1]
            )
            mended = rows[0].copy()
            mended[is_bad] = next(donors, middle)
            changed = paddle.to_tensor(mended.reshape(arrays[0].shape)).astype(tensors[0].dtype)
            if not (without := present.loss({slot: changed})) <= history.ceiling:
                continue
            position = int(far[0].argmax())
            element = int(abs(rows[0][position] - middle).argmax())
            field, sample = self._source(present, slot, position)
            seen = BadBatch(
                step=history.step,
                loss=loss,
                usual=trends.level(history) or math.nan,
                on_others=on_others,
                without=without,
                field=field,
                position=position,
                element=elements.unravel(element, arrays[0].shape[1:])
                if mended.shape[1] > 1
                else (),
                count=int(is_bad.sum()),
                value=float(rows[0][position, element]),
                low=min(float(part.min()) for part in ordinary if len(part)),
                high=max(float(part.max()) for part in ordinary if len(part)),
                sample=sample,
            )
            return spikes.Outlier(seen, float(far[0][position]) / usual)
        return None

    def _source(self, lesson: Lesson, slot: Slot, position: int) -> tuple[Field, Sample | None]:
        """Where this part of the batch comes from."""
        origins = Origins(sites.frames_from(sys._getframe()))
        live: list[Any] = [t for each in lesson.behind(slot) if (t := each.ref()) is not None]
        held = [*filter(None, map(origins.holding, live))]
        is_target = any(slot is goal.target for goal in lesson.goals)
        start, place, sample = held[-1] if held else None, int(is_target), None
        for tensor in live:
            if batch := self.program.loaders.batch_of(tensor):
                feed, place = batch.feed, batch.field_of(tensor) or 0
                dataset = type(feed.dataset()).__name__
                start = lines.of_loader(origins, feed.created_at, dataset, place) or start
                if feed.is_in_order and feed.size and feed.collate is None:
                    index = (batch.number - 1) * feed.size + position
                    sample = Sample(position=position, index=index, dataset=dataset, loaded_at=None)
        field = Field(
            name=held[0].name if held else None,
            is_target=is_target,
            trail=tuple(lines.field_trail(origins, start, place)),
            used_at=sites.location_of(lesson.user_of(slot).site),
        )
        return field, sample
