"""Decides when to look closely, and passes what happens to the checks. Main thread only."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from firstfault.findings import Finding, Severity
from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.audit.accumulation import Accumulation
from firstfault.frameworks.torch.audit.batch_axis import BatchAxis
from firstfault.frameworks.torch.audit.check import Check, Step, gradient_norms
from firstfault.frameworks.torch.audit.checkpoints import Checkpoints
from firstfault.frameworks.torch.audit.clipping import Clipping
from firstfault.frameworks.torch.audit.feature_leaks import FeatureLeaks
from firstfault.frameworks.torch.audit.gradient_paths import GradientPaths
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
from firstfault.frameworks.torch.graph import leaves_under
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.module_habits import Habits
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.tape import Call
from firstfault.frameworks.torch.trace.graph import Trace
from firstfault.watched.audit_schedule import AuditSchedule, is_sampled, taking_turns
from firstfault.watched.process import Shield, is_for_the_program
from firstfault.watched.sites import Site

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

_FREE_TRACES = 64
_TRACES_AFTER_A_CHANGE = 4
_EVALUATION_CALLS = 8  # From one line; then a trace has seen enough of an evaluation.
_MOST_CONTEXTS = 256
_REVISED = "This replaces the earlier finding, with the figures of a later step."
_MOST_PASSES = 32  # Of backward, per update.
_PASSES_PER_TRACE = 16


class Auditor:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.recorder = watcher.local.recorder
        self.shield = Shield(lambda error: self.give_up(error, self._checks))
        self.schedule = AuditSchedule()
        self.backward_passes = 0
        self.last_backward: Site | None = None
        self.last_clearing: Site | None = None
        self.busy: set[int] = set()  # The checks for which a patched call is running.
        self.is_finishing = False
        self.follows_leak = False  # Its figures are still to come, so every audit needs a trace.
        self.is_due = True
        self.wants_calls = True  # To hear of every model call, and not only of new kinds.
        self.observer: Observer | None = None
        self.switches = Switches(self)
        self.checkpoints = Checkpoints(self)
        self.penalties = Penalties(self)
        self.clipping = Clipping(self)
        self.schedules = Schedules(self)
        self.streams = Streams(self)
        self.movement = Movement(self)
        # Causes come before their effects.
        checks = [
            *(self.switches, self.checkpoints, Accumulation(self), self.movement, Orphans(self)),
            *(GradientPaths(self), self.penalties, Decay(self), self.clipping, self.schedules),
            *(TrainingMode(self), ValidationMode(self), Probabilities(self), Broadcasts(self)),
            *(TokenLeaks(self), FeatureLeaks(self), BatchAxis(self), self.streams),
        ]
        ignored = set(watcher.process.settings.ignored)
        self._checks = [c for c in checks if not c.rules or not ignored.issuperset(c.rules)]
        self._checked: set[str] = set()
        self._met: set[tuple[int, object]] = set()
        self._inherited = False
        self._traces = 0
        self._traces_left = _TRACES_AFTER_A_CHANGE
        self._asks, self._asked_at = 0, -1
        self._passes: list[Call] = []
        self._reached: dict[int, Any] | None = None
        self._is_too_deep = False  # A graph of this step was.

    @property
    def has_unseen_passes(self) -> bool:
        return len(self._passes) > _MOST_PASSES

    @property
    def _optimizers(self) -> int:
        return taking_turns(len(self.watcher.updates.ledgers))

    def is_here(self) -> bool:
        """Whether the program itself is running, on the audited thread."""
        recorder = self.watcher.local.recorder
        return recorder is self.recorder and bool(self._checks) and recorder.tracer is None

    def tell(self, check: Check, event: Callable[[], None]) -> None:
        """Run one event of one check, from a patch of ours."""
        if self.watcher.local.recorder is self.recorder and check in self._checks:
            self._each(lambda _: event(), [check])

    def say(self, finding: Finding | None, *, revised: bool = False) -> bool:
        if finding is None:
            return False
        verdicts = self.watcher.verdicts
        if finding.severity is Severity.NOTE:
            verdicts.note(finding)
        elif revised or not verdicts.knows(finding.id):
            verdicts.publish(finding, _REVISED if revised else None, revised=revised)
        return True

    def is_first(self, check: Check, key: object) -> bool:
        """True once for each check and key, up to a limit."""
        count = len(self._met)
        if count < _MOST_CONTEXTS:
            self._met.add((id(check), key))
        return len(self._met) > count

    def checked(self, rule: str) -> None:
        if rule not in self._checked:
            self._checked.add(rule)
            self.watcher.process.channel.send("checked", rule=rule)

    def changed(self, *, is_new_run: bool = False) -> None:
        """There is a new optimizer, new weights or the like: audit the next updates."""
        if self._checks and self.schedule.changed(self._optimizers, is_new_run=is_new_run):
            self.is_due = True
            self.await_model_call()
            self._traces_left = _TRACES_AFTER_A_CHANGE * self._optimizers
            if is_new_run:
                self._met.clear()
                self._each(lambda check: check.on_new_run())

    def look_again(self) -> None:
        """A suspicion wants another trace. One that never settles gets them ever more rarely."""
        if self._asked_at != self.schedule.updates:
            self._asked_at, self._asks = self.schedule.updates, self._asks + 1
            if is_sampled(self._asks, _FREE_TRACES):
                self.schedule.stay()
                self.is_due = True
                self.await_model_call()
                self._traces_left = max(self._traces_left, self._optimizers)

    def await_model_call(self) -> None:
        self.wants_calls = bool(self._checks)
        self.recorder.routines.clear()

    def trained_parameters(self) -> list[Tensor]:
        """Of every optimizer, and of updates written by hand."""
        optimizers = (optimizer for optimizer, _ in self.watcher.updates.ledgers.items())
        held = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        return list({id(p): p for p in (*held, *self.watcher.manual.parameters())}.values())

    def on_model_call(
        self, recorder: Recorder, call: Call, module: nn.Module, habits: Habits
    ) -> None:
        context = (call.site, call.grad, call.training)
        is_new = context not in habits.contexts
        if is_new:
            if len(habits.contexts) >= _MOST_CONTEXTS:
                habits.contexts.clear()
            habits.contexts.add(context)
        if recorder is not self.recorder or not self._checks:
            return
        self.wants_calls = False
        self._each(
            lambda check: check.on_model_call(call, module), [self.switches, self.checkpoints]
        )
        if self.observer is None:
            self._traces += is_new
            if is_new and call.grad and self.schedule.updates:
                self.changed()
            if (is_new and is_sampled(self._traces, _FREE_TRACES)) or (
                call.grad and self._wants_trace()
            ):
                self._begin_trace()
        if self.observer is None and self._wants_trace():
            self.await_model_call()

    def after_call(self, scores: list[Score]) -> None:
        """An outermost call has returned, and the trace has it."""
        assert self.observer
        trace = self.observer.trace
        for score in scores if scores and not self._shows_ruin(trace) else ():
            self._each(lambda check: check.on_score(trace, score))  # noqa: B023
        call, is_long = trace.call, False
        if call and call.training is not None and not call.grad:
            trace.calls_at[call.site] += 1
            is_long = trace.calls_at[call.site] > _EVALUATION_CALLS
        if trace.is_full or is_long or len(trace.backwards) > _PASSES_PER_TRACE:
            self._traces_left -= not is_long
            self._end_trace(None)

    def before_backward(self, recorder: Recorder, call: Call, roots: Any) -> None:
        self.backward_passes += call.function.name == "backward"
        self.last_backward = call.site
        if not self.is_due or recorder is not self.recorder or len(self._passes) > _MOST_PASSES:
            return
        self._passes.append(call)
        if self.observer and call.function.name == "backward":
            with self.shield, private.without_torch_function():
                leaves = leaves_under(values.tensors_in(roots))
                self._is_too_deep |= leaves is None
                found = {id(leaf): weakref.ref(leaf) for leaf in leaves or ()}
                self._reached = None if self._is_too_deep else {**(self._reached or {}), **found}
        self._each(lambda check: check.before_backward(call))

    def after_backward(self, call: Call) -> None:
        if self._passes and self._passes[-1] is call:
            self._each(lambda check: check.after_backward(call))

    def before_update(self, recorder: Recorder, update: Update, parameters: list[Tensor]) -> None:
        if recorder is not self.recorder or private.backward_task() >= 0:
            return
        step = None
        with self.shield, private.without_torch_function(), self.watcher.aside():
            alive = ((key, ref()) for key, ref in (self._reached or {}).items())
            reached = {key: leaf for key, leaf in alive if leaf is not None}
            norms = gradient_norms(parameters)
            step = Step(
                update, parameters, norms, self._passes, None if self._reached is None else reached
            )
        if step:
            self._each(lambda check: check.before_update(step))
            self._end_trace(step)

    def after_update(self, recorder: Recorder, update: Update) -> None:
        if recorder is not self.recorder:
            self.watcher.process.gap("silent faults in updates made outside the main thread")
            return
        if not (self.is_due or self.observer or self.streams.is_armed) and self.schedule.pass_by():
            return
        if self.streams.is_armed:
            self.tell(self.streams, lambda: self.streams.on_update(update))
        if self.is_due:
            self._each(lambda check: check.after_update(update))
            self._passes, self._reached, self._is_too_deep = [], None, False
            if update.step == 0:  # What ran before now ran on untrained weights.
                for _, habits in self.watcher.habits.items():
                    habits.contexts = {context for context in habits.contexts if context[1]}
                self.recorder.routines.clear()
        if self.observer:
            self._end_trace(None)
        was_due = self.is_due
        self.schedule.advance(self._optimizers)
        if self.schedule.is_due and self._checks:
            self.is_due = True
            if not was_due:
                wants_traces = self.schedule.is_thorough or self.follows_leak
                self._traces_left = self._optimizers if wants_traces else 0
            if self._wants_trace():
                self._begin_trace()
        elif was_due:
            self.is_due = False
            self._each(lambda check: check.on_rest())

    def finish(self, ended_well: bool) -> None:
        self.is_finishing = ended_well
        if self.observer:
            self._end_trace(None)
        if ended_well and not self._inherited:
            self._each(lambda check: check.finish())

    def forget_tensors(self) -> None:
        self._drop_trace()
        self._passes, self._reached, self._is_too_deep = [], None, False
        for check in self._checks:
            check.forget_tensors()

    def after_fork(self) -> None:
        """What waits for the end of the run is the parent's to report."""
        self._checked.clear()
        self._inherited = True

    def retire(self) -> None:
        self.forget_tensors()
        self._checks, self.is_due, self.wants_calls = [], False, False

    def give_up(self, error: Exception, checks: list[Check]) -> None:
        details = "".join(traceback.format_exception(error))
        rules = [rule for check in checks for rule in check.rules]
        self.watcher.process.channel.send(
            "check-failed", rules=rules, error=type(error).__name__, details=details
        )
        self._checks = [check for check in self._checks if check not in checks]
        if not self._checks:
            self.retire()

    def _wants_trace(self) -> bool:
        return self.is_due and self._traces_left > 0

    def _begin_trace(self) -> None:
        if self.recorder.tracer is None and not self.watcher.deep:
            self.observer = self.recorder.observer = Observer(self, self.recorder)
            self.recorder.routines.clear()

    def _end_trace(self, step: Step | None) -> None:
        if observer := self.observer:
            self._traces_left -= step is not None
            if not self._shows_ruin(observer.trace):
                self._each(lambda check: check.on_trace(observer.trace, step))
            self._drop_trace()
            if self._wants_trace():
                self.await_model_call()

    def _shows_ruin(self, trace: Trace) -> bool:
        """What a ruined model computes says nothing of the program."""
        policy = self.watcher.policy
        if not policy.ruins.ever:
            return False
        with self.watcher.aside():
            return policy.inheritance.is_in(filter(None, {node.call: 0 for node in trace.nodes}))

    def _drop_trace(self) -> None:
        if self.observer:
            self.observer.trace.discard()
        self.observer = self.recorder.observer = None

    def _each(self, event: Callable[[Check], None], chosen: list[Check] | None = None) -> None:
        if not self._checks or not self.watcher.active:
            return
        with self.watcher.process.shield, private.without_torch_function(), self.watcher.aside():
            for check in (
                self._checks if chosen is None else filter(self._checks.__contains__, chosen)
            ):
                try:
                    event(check)
                except Exception as error:
                    if is_for_the_program(error):
                        raise
                    self.give_up(error, [check])
