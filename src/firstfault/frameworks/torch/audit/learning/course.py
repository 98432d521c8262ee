"""What is kept of one optimizer's training, in case it does not learn."""

from __future__ import annotations

import weakref

from firstfault.findings import Location
from firstfault.frameworks.torch.audit.check import AuditContext, Step
from firstfault.frameworks.torch.audit.learning.copies import MOST_WEIGHT_BYTES, Recipe
from firstfault.frameworks.torch.audit.learning.fields import Fields
from firstfault.frameworks.torch.audit.learning.goals import Marks
from firstfault.frameworks.torch.audit.learning.lesson import Lesson, Tensors
from firstfault.frameworks.torch.base import device
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory
from firstfault.frameworks.torch.trace.script import Value
from firstfault.observations.common import Maker
from firstfault.observations.learning import Field, Parting
from firstfault.training.learning import trends
from firstfault.training.learning.spikes import Training
from firstfault.training.run import Run
from firstfault.watched.origins import Origins

EARLY_LESSONS = 4  # The steps that a new optimizer has traced anyway.
_MOST_EARLY_BYTES = 16 * 2**20  # Kept by a healthy run too; a cap on memory.
_DEARER_ON_A_DEVICE = 16
MOST_LESSON_BYTES = 64 * 2**20  # Only kept on a symptom; as much as a trace may copy.
_MOST_RATES = 1024  # Updates, up to the last judgement.


class Course(Training):
    history: OptimizerHistory

    def __init__(self, audit: AuditContext, step: Step) -> None:
        """At its first traced update."""
        super().__init__(
            audit, step.history, began_empty=not getattr(step.optimizer, "state", True)
        )
        self.refs: list[Ref] = [*map(weakref.ref, step.parameters)]
        self.shapes = [parameter.shape for parameter in step.parameters]
        self.is_at_hand = all(map(device.is_at_hand, step.parameters))
        self.known_findings = set(audit.run.reporter.published)
        self.early: list[Lesson] = []
        self.fields: Fields | None = None  # Of the last of those.
        self.rates: list[float] = []
        self.given_rate = step.update.summary.rate
        self.is_explained = self.was_tried = False
        self.in_one_pass = False  # All its batches so far came from one pass over a loader.
        # The weights at update 0, of which a small model has a copy anyway.
        kept, self._first = self.history.known_good, Tensors()
        if kept and not kept.step and sum(w.nbytes for w in kept.weights) <= MOST_WEIGHT_BYTES:
            self._first = dict(zip(map(id, self.refs), kept.weights, strict=False))
        self.weights: Tensors = {}  # As they were last seen, once there is a symptom.
        self.labels: dict[int, str] = {}  # Of weights and modules, by the ids of their references.
        self.parting: Parting | None = None  # Of labels from inputs, once that is asked.
        self.recipe: Recipe | None = None
        if step.optimizer is not None:
            keys = dict(zip(map(id, step.parameters), map(id, self.refs), strict=True))
            self.recipe = Recipe.of(audit.recorder, step.optimizer, keys)
            given = [g.get("initial_lr", g.get("lr")) for g in step.optimizer.param_groups]
            self.given_rate = max((r for r in given if type(r) in (float, int)), default=None)
        touches = zip(
            self.refs, map(audit.program.parameters.writing, step.parameters), strict=True
        )
        self.touches = {id(ref): touch for ref, touch in touches if touch}

    @property
    def pattern(self) -> Lesson:
        return self.early[-1]

    @property
    def is_small(self) -> bool:
        weights = self.pattern.weights.values() if self.early else ()
        return bool(self._first) and 0 < sum(v.nbytes for v in weights) <= MOST_WEIGHT_BYTES

    @property
    def first(self) -> Tensors:
        """Only after `take_weights`."""
        return self._as_weights(self._first)

    @property
    def loaded_at(self) -> Location | None:
        loads = [touch for touch in self.touches.values() if touch.op == "copy_"]
        return loads[0].maker().location if 2 * len(loads) > len(self.refs) else None

    def is_current(self, run: Run) -> bool:
        return run.latest is self.history

    def before_jump(self) -> tuple[int, Tensors]:
        """The weights to cross a spike with, and their step. Only after `take_weights`."""
        kept = self.history.known_good
        if kept is None or (self.is_resumed and self.history.step < trends.RESUMING):
            return 0, self.first
        return kept.step, self._as_weights(
            dict(zip(map(id, self.refs), kept.weights, strict=False))
        )

    def _as_weights(self, on_host: Tensors) -> Tensors:
        then = {k: on_host[k].to(w) for k, w in self.weights.items() if k in on_host}
        return self.weights | {k: w for k, w in then.items() if w.shape == self.weights[k].shape}

    @property
    def may_read(self) -> bool:
        """On a device that takes a wait, which only a symptom on the curve is worth."""
        return self.is_at_hand or not trends.has_fallen(self.history)

    def keep_early(self, lesson: Lesson, fields: Fields) -> None:
        room = _MOST_EARLY_BYTES // (1 if self.is_at_hand else _DEARER_ON_A_DEVICE)
        if lesson.nbytes <= room:
            self.early.append(lesson)
            self.fields = fields
            while sum(kept.nbytes for kept in self.early) > room:
                del self.early[0]

    def note_rates(self) -> None:
        known = len(self.rates)
        if known < _MOST_RATES:
            self.rates += trends.rates_in(s for s in self.history.summaries if s.step >= known)

    def take_weights(self, lesson: Lesson) -> None:
        """With their names: the model may be gone by the time that it is judged."""
        self.weights |= {key: weight.clone() for key, weight in lesson.live_weights().items()}
        self.take_names(lesson)
        if self.recipe and self.history.summaries[-1].is_clipped:
            norms = (s.gradient_norm or 0 for s in self.history.summaries if s.is_clipped)
            self.recipe.clipped_to = max(norms)
        own = set(map(id, self.refs))
        if any(v.needs_grad and key not in own for key, v in lesson.weights.items()):
            self.recipe = None  # Another optimizer has a part in the training.

    def take_names(self, lesson: Lesson) -> None:
        if not self.labels:
            names = Names()
            for key, value in lesson.weights.items():
                label = None if (weight := value.ref()) is None else names.label(weight)
                self.labels[key] = label or f"a tensor of shape {list(value.shape)}"
            for ref in filter(None, (layer.module for layer in lesson.layers)):
                if (module := ref()) is not None:
                    self.labels[id(ref)] = names.module(module)

    def initialiser(self, key: int) -> Maker | None:
        touch = self.touches.get(key)
        is_start = touch and (touch.op in Ops.INITIALISER or not self.loaded_at)
        return touch.maker() if touch and is_start else None

    def origins(self) -> Origins:
        from firstfault.training.learning.lines import origins_at

        lesson = self.pattern
        lines = (line for op in (*lesson.preparing, *lesson.operations) for line in op.lines)
        loaders = self.fields.places() if self.fields else []
        return origins_at([self.history.updated_at, self.history.created_at, *loaders, *lines])

    def field(self, value: Value) -> Field:
        """Of a value of the pattern."""
        assert self.fields
        return self.fields.describe(self.origins(), value)


def size_of(lessons: list[Lesson], marks: list[Marks]) -> int:
    return sum(kept.nbytes for kept in lessons) + sum(m.predicted.nbytes for m in marks)
