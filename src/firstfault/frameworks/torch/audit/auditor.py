"""Decides when to look closely, and passes what happens to the checks. Main thread only."""

from __future__ import annotations

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import Tensor, nn

from firstfault.findings import Finding
from firstfault.frameworks.torch.audit.accumulation import Accumulation
from firstfault.frameworks.torch.audit.batch_axis import BatchAxis
from firstfault.frameworks.torch.audit.check import (
    FREE_TRACES,
    AuditContext,
    Check,
    Step,
    alive,
    gradient_norms,
)
from firstfault.frameworks.torch.audit.checkpoints import Checkpoints
from firstfault.frameworks.torch.audit.clipping import Clipping
from firstfault.frameworks.torch.audit.feature_leaks import FeatureLeaks
from firstfault.frameworks.torch.audit.gradient_paths import GradientPaths
from firstfault.frameworks.torch.audit.learning.check import Learning
from firstfault.frameworks.torch.audit.learning.curves import Curves
from firstfault.frameworks.torch.audit.learning.layers import Layers
from firstfault.frameworks.torch.audit.losses import Broadcasts, Probabilities
from firstfault.frameworks.torch.audit.modes import Switches, TrainingMode, ValidationMode
from firstfault.frameworks.torch.audit.movement import Movement
from firstfault.frameworks.torch.audit.observer import Observer
from firstfault.frameworks.torch.audit.orphans import Orphans
from firstfault.frameworks.torch.audit.penalties import Decay, Penalties
from firstfault.frameworks.torch.audit.schedules import Schedules
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.audit.streams import Streams
from firstfault.frameworks.torch.audit.token_leaks import TokenLeaks
from firstfault.frameworks.torch.audit.tuning.adapters import FrozenWeights, UnsavedWeightsCheck
from firstfault.frameworks.torch.audit.tuning.targets import TokenTargets
from firstfault.frameworks.torch.audit.validation.evaluations import Evaluations
from firstfault.frameworks.torch.audit.validation.inputs import OtherPreparation
from firstfault.frameworks.torch.audit.validation.labels import OtherLabels
from firstfault.frameworks.torch.audit.validation.overlap import SharedSamplesCheck
from firstfault.frameworks.torch.audit.validation.randomness import RandomValidation
from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.autograd import leaves_under
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.program.loaders import Batch
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.trace.graph import Trace
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.epochs import FIRST_BATCHES, Epoch

_EVALUATION_CALLS = 8  # From one line; then a trace has seen enough of an evaluation.
_FEWER_CALLS, _LARGE_INPUTS = 2, 2 * 2**20  # The same once it has copied so many bytes of them.
_TO_NUMPY = ("numpy", "__array__", "tolist")
_MOST_CONTEXTS = 256  # Of one module; a cap on memory, for generated code.
# Elements that a taped call writes, or reads of weights. Above that, the tape costs under 2%.
_CHEAP_CALL = 2**18
_RECENT_TRACES = 4  # One for each optimizer that takes a turn.
_PASSES_PER_TRACE = 16  # Of backward; a cap on time, for a long accumulation.


class Auditor(AuditContext):
    def __init__(self, replayer: Replayer, program: Program) -> None:
        super().__init__(replayer, program)
        self.switches = Switches(self)
        self.checkpoints = Checkpoints(self)
        self.schedules = Schedules(self)
        self.streams = Streams(self)
        self._accumulation = Accumulation(self)
        penalties, movement = Penalties(self), Movement(self, self.schedules)
        self.clipping = Clipping(self, penalties)
        self.targets, self.frozen = TokenTargets(self), FrozenWeights(self)
        self.unsaved = UnsavedWeightsCheck(self)
        validation = [RandomValidation(self), OtherPreparation(self), SharedSamplesCheck(self)]
        validation.append(OtherLabels(self))
        self._evaluations = Evaluations(self, validation)
        self._learning = Learning(self, self.schedules)
        self._curves = Curves(self, self.schedules, self._learning)
        # Causes come before their effects.
        checks = [
            *(self.switches, self.checkpoints, self._accumulation, movement),
            *(Orphans(self, movement), GradientPaths(self, movement), penalties, Decay(self)),
            *(self.clipping, self.schedules, TrainingMode(self, self.switches)),
            *(ValidationMode(self, self.switches), Probabilities(self), Broadcasts(self)),
            *(TokenLeaks(self), FeatureLeaks(self), BatchAxis(self), self.streams),
            *(self.targets, self.frozen, self.unsaved, self._evaluations, *validation),
            *(self._learning, Layers(self), self._curves),
        ]
        self._enlist(checks)
        self.await_model_call()
        self._observer: Observer | None = None
        self._pid = os.getpid()
        self._traces = 0
        self._work: deque[tuple[int, int]] = deque(maxlen=_RECENT_TRACES)  # Elements and calls.
        self.is_cheap = False  # The tape is a large part of a step's time.
        self._leaves: list[list[Ref] | None] = []  # Of each traced pass; None if it was too deep.

    @property
    def is_busy(self) -> bool:
        """Whether it needs the next call, even if that computes no gradients."""
        return self._observer is not None or self._awaits_any_call

    @property
    def trace(self) -> Trace | None:
        """The one that is being taken down."""
        return self._observer.trace if self._observer else None

    def is_here(self) -> bool:
        """Whether the program itself is running, on the audited thread."""
        recorder = self._recorders.current
        return recorder is self.recorder and bool(self._checks) and recorder.tracer is None

    def tell(self, check: Check, event: Callable[[], None]) -> None:
        """Run one event of one check, from a patch of ours."""
        if self._recorders.local.recorder is self.recorder and check in self._checks:
            self._each(lambda _: event(), [check])

    def on_batch(self, batch: Batch, epoch: Epoch) -> None:
        if epoch.batches == 1:
            self.tell(self._evaluations, lambda: self._evaluations.on_first_batch(epoch))
        if epoch.trains and epoch.batches <= FIRST_BATCHES and is_sampled(epoch.batches, 1):
            self.tell(self.streams, lambda: self.streams.on_training_batch(batch, epoch))

    def trace_evaluations_again(self) -> None:
        super().trace_evaluations_again()
        trace = self.trace  # It has room for only a few scores from each line.
        if trace and trace.calls_at and not any(node.live for node in trace.nodes):
            self._end_trace(None)

    def on_unfreezing(self, call: Call, parameter: Tensor) -> None:
        if self.program.parameters.unfreezing(parameter) is None:
            self.changed()

    def on_spike(self, update: Update) -> Finding | None:
        """The finding, if the update is to be dropped."""
        found: list[Finding | None] = [None]
        loss = update.summary.loss or 0.0
        self.tell(self._learning, lambda: found.append(self._learning.on_spike(update, loss)))
        self.tell(self._curves, lambda: self._curves.on_spike(update.history, loss))
        return found[-1]

    def on_clearing(self, frame: FrameType) -> None:
        self._accumulation.on_clearing(frame)

    def on_model_call(self, recorder: Recorder, call: Call, module: nn.Module) -> None:
        context = (call.site, call.grad, call.training)
        contexts = self._contexts.get(module) or self._contexts.put(module, set())
        is_new = context not in contexts
        if not (is_new or self._awaits_any_call or (self._wants_calls and call.grad)):
            return
        if is_new:
            if len(contexts) >= _MOST_CONTEXTS:
                contexts.clear()
            contexts.add(context)
        if recorder is not self.recorder or not self._checks:
            return
        self._want_calls(False)
        listening = [self.switches, self.checkpoints]
        self._each(lambda check: check.on_model_call(call, module), listening)
        if self._observer is None:
            self._traces += is_new
            if is_new and call.grad and self.schedule.updates:
                self.changed()
            is_worth_a_look = is_new and is_sampled(self._traces, FREE_TRACES)
            if is_worth_a_look or (call.grad and self._wants_trace()):
                self._begin_trace()
        if self._observer is None and self._wants_trace():
            self._want_calls(True)

    def _after_call(self, scores: list[Score]) -> None:
        """An outermost call has returned, and the trace has it."""
        assert self._observer
        trace = self._observer.trace
        if (returned := trace.call) and returned.training is not None:
            self._each(lambda check: check.on_model_result(trace, returned))
        for score in scores if scores and not self._shows_ruin(trace) else ():
            self._each(lambda check: check.on_score(trace, score))  # noqa: B023
        if trace.nodes and (last := trace.nodes[-1]).name in _TO_NUMPY:
            self._each(lambda _: self._evaluations.on_read(trace, last), [self._evaluations])
        call, is_long = trace.call, False
        if call and call.training is not None and not call.grad:
            trace.calls_at[call.site] += 1
            is_large = sum(given.copy.nbytes for given in trace.model_inputs) > _LARGE_INPUTS
            is_long = trace.calls_at[call.site] > (_FEWER_CALLS if is_large else _EVALUATION_CALLS)
        if trace.is_full or is_long or len(trace.backwards) > _PASSES_PER_TRACE:
            self._traces_left -= not is_long
            self._end_trace(None)

    def before_backward(self, recorder: Recorder, call: Call, roots: Any) -> None:
        self.last_backward = call.site
        if not self.is_due or recorder is not self.recorder or self.has_unseen_passes:
            return
        self._passes.append(call)
        if self._observer and call.function.name == "backward":
            with self.shield, private.without_torch_function():
                leaves = leaves_under(values.tensors_in(roots))
                self._leaves.append(None if leaves is None else [*map(weakref.ref, leaves)])
        self._each(lambda check: check.before_backward(call))

    def after_backward(self, call: Call) -> None:
        if self._passes and self._passes[-1] is call:
            self._each(lambda check: check.after_backward(call))

    def before_update(self, recorder: Recorder, update: Update, parameters: list[Tensor]) -> None:
        if recorder is not self.recorder or private.backward_task() >= 0:
            return
        step = None
        with self.shield, self._recorders.unseen():
            norms = gradient_norms(parameters)
            reached = None
            if self._leaves and None not in self._leaves:
                reached = {id(leaf): leaf for refs in self._leaves for leaf in alive(refs or ())}
            step = Step(update, update.optimizer, parameters, norms, self._passes, reached)
        if step:
            self._each(lambda check: check.before_update(step))
            self._end_trace(step)

    def after_update(self, recorder: Recorder, update: Update) -> None:
        if recorder is not self.recorder:
            self.run.process.not_checked("silent faults in updates made outside the main thread")
            return
        if not (self.is_due or self._observer or self.streams.is_armed) and self.schedule.pass_by():
            return
        if self.streams.is_armed:
            self.tell(self.streams, lambda: self.streams.on_update(update))
        if self.is_due:
            self._each(lambda check: check.after_update(update))
            self._passes, self._leaves = [], []
            if update.step == 0:  # What ran before now ran on untrained weights.
                self.trace_evaluations_again()
        self._end_trace(None)
        was_due = self.is_due
        self.schedule.advance(self._optimizers)
        if self.schedule.is_due and self._checks:
            self.is_due = True
            if not was_due:
                is_asked = any(check.wants_traces for check in self._checks)
                self._traces_left = self._optimizers if is_asked or self.schedule.is_thorough else 0
            if self.schedule.updates in self._traced_at:
                self._traced_at.remove(self.schedule.updates)
                self._traces_left = max(self._traces_left, 1)
            if self._wants_trace():
                self._begin_trace()
        elif was_due:
            self.is_due = False
            self._each(lambda check: check.on_rest())

    def finish(self, ended_well: bool) -> None:
        self.is_finishing = ended_well
        self._end_trace(None)
        if ended_well and os.getpid() == self._pid:  # In a fork, these are the parent's to report.
            # Gradients of 0 may be only a symptom of what another check explains.
            in_order = sorted(self._checks, key=lambda check: isinstance(check, GradientPaths))
            self._each(lambda check: check.finish(), in_order)

    def forget_tensors(self) -> None:
        self._drop_trace()
        self._passes, self._leaves = [], []
        for check in self._checks:
            check.forget_tensors()

    def retire(self) -> None:
        self.forget_tensors()
        self._checks, self.is_due = [], False
        self._want_calls(False)

    def give_up(self, error: Exception, checks: Sequence[Check]) -> None:
        super().give_up(error, checks)
        if not self._checks:
            self.retire()

    def _wants_trace(self) -> bool:
        return self.is_due and self._traces_left > 0

    def _begin_trace(self) -> None:
        if self.recorder.tracer is None and not self.replayer.deep:
            self._observer = Observer(self, self._after_call)
            self.recorder.observe(self._observer)

    def _end_trace(self, step: Step | None) -> None:
        if observer := self._observer:
            self._traces_left -= step is not None
            self._weigh(observer.trace)
            if not self._shows_ruin(observer.trace):
                self._each(lambda check: check.on_trace(observer.trace, step))
            self._drop_trace()
            if self._wants_trace():
                self.await_model_call()

    def _weigh(self, trace: Trace) -> None:
        weights = (edge.shape for node in trace.nodes for edge in node.inputs if edge.parameter)
        elements = sum(map(math.prod, (*weights, *(node.shape for node in trace.nodes))))
        self._work.append((elements, len({node.call for node in trace.nodes})))
        elements, calls = map(sum, zip(*self._work, strict=True))
        self.is_cheap = elements < calls * _CHEAP_CALL

    def _shows_ruin(self, trace: Trace) -> bool:
        """What a ruined model computes says nothing of the program."""
        with self._recorders.unseen():
            return self.program.inheritance.is_in(filter(None, {n.call: 0 for n in trace.nodes}))

    def _drop_trace(self) -> None:
        if self._observer:
            self._observer.close()
            self.recorder.observe(None)
        self._observer = None
