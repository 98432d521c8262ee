"""The update check: measure the gradients before each update, and the weights after it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from firstfault.frameworks.torch.audit.auditor import Auditor
from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.structure import parameters_of
from firstfault.frameworks.torch.guard.deferred import DeferredUpdateCheck
from firstfault.frameworks.torch.guard.measuring import Measurer, Questions
from firstfault.frameworks.torch.guard.weight_checks import WeightChecks
from firstfault.frameworks.torch.program.optimizers import Backup, Optimizers, Update
from firstfault.frameworks.torch.record.events import tell
from firstfault.frameworks.torch.record.pending_reads import Arrived, PendingReads, Read, Topic
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.training.learning.trends import renew_ceiling
from firstfault.training.pauses import Pauses
from firstfault.training.updates import Updates
from firstfault.watched import sites

__tracebackhide__ = True  # For pytest.


class _Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure, with the closure's result."""


class UpdateGuard:
    def __init__(
        self,
        replayer: Replayer,
        optimizers: Optimizers,
        reads: PendingReads,
        measurer: Measurer,
        weights: WeightChecks,
        deferred: DeferredUpdateCheck,
        auditor: Auditor,
        core: Updates[Update],
        pauses: Pauses,
    ) -> None:
        self._run = replayer.run
        self._recorders = replayer.recorders
        self._replayer = replayer
        self._optimizers = optimizers
        self._reads = reads
        self._measurer = measurer
        self._weights = weights
        self._deferred = deferred
        self._auditor = auditor
        self._core = core
        self._pauses = pauses
        self._shield = replayer.process.shield
        self.applied = 0

    def step(self, step: Callable[..., Any], is_stock: bool, args: Any, kwargs: Any) -> Any:
        """Run an optimizer's own `step`. The recorder has been entered, and Dynamo is off."""
        run, recorder = self._run, self._recorders.local.recorder
        outer: Update | None = recorder.update
        if outer is None and recorder.tracer and recorder.tracer.sandbox:
            return None  # A replay never updates.
        update = None
        try:
            if outer is None and run.active and not recorder.stands_aside():
                update = self._begin(recorder, args[0], is_stock)
        except Exception as error:
            run.process.fail(error)
        if update is None:
            if outer and outer.bad and is_stock:
                self._gate(recorder, outer, as_stock=True)  # The subclass has had its chance.
                if outer.dropped:
                    return None
            return step(*args, **kwargs)
        recorder.update, result = update, None
        try:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            given, named = args, kwargs
            if not callable(closure):
                self._gate(recorder, update)
            elif "closure" in kwargs:
                named = {**kwargs, "closure": self._checked(closure, recorder, update)}
            else:
                given = (args[0], self._checked(closure, recorder, update), *args[2:])
            if not update.dropped:
                result = step(*given, **named)
        except _Dropped as dropped:
            result = dropped.args[0]
        finally:
            recorder.update = None
            if update.flagged is not None:
                vars(args[0]).pop("found_inf", None)
                vars(args[0]).update(update.flagged)
        self.applied += 1
        try:
            if run.active:
                self._after(recorder, update)
        except Exception as error:
            run.process.fail(error)
        if update.retried and update.line_search is not None:
            with self._shield:
                recorder.step.end()
            return self.step(step, is_stock, args, kwargs)
        if update.retried:  # The gradients are there; a closure would add them a second time.
            self.step(step, is_stock, args[:1], {})
        return result

    def skipped(self, optimizer: Any, scale: Tensor) -> None:
        """A GradScaler saw an overflow and did not call the optimizer."""
        recorder, update = self._recorders.local.recorder, None
        with self._shield:
            if self._run.active and not recorder.stands_aside():
                update = self._begin(recorder, self._optimizers.unwrapped(optimizer), False)
        if update:
            self._gate(recorder, update, scale=scale)
            with self._shield:
                self._close(recorder, update)

    def end_step(self, recorder: Recorder, update: Update) -> None:
        if self._reads.queued:
            self._reads.flush(Topic.RESULTS)
        recorder.step.end()
        self._core.end_step()
        if self._run.settings.deep_from is not None:
            self._replayer.begin_step()
        self._auditor.after_update(recorder, update)
        if recorder is self._recorders.main:
            self._pauses.after_update()
            if self._auditor.is_due:
                self._pauses.resume()

    def _begin(self, recorder: Recorder, optimizer: Any, trusted: bool) -> Update:
        if recorder.hand_update:
            tell(recorder.events.weights_used, recorder)
        history = self._optimizers.get(optimizer) or self._optimizers.add(optimizer, None)
        site = sites.user_site(recorder.stepped_from or sys._getframe(3))
        update = Update(history, site, recorder.step, optimizer, trusted)
        self._core.begin(update)
        return update

    def _checked(
        self, closure: Callable[..., Any], recorder: Recorder, update: Update
    ) -> Callable[..., Any]:
        """The gradients that count are those which the closure computes."""
        calls, place, update.has_closure = 0, recorder.mode_place, True

        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            if recorder.update is not update:  # Kept, and called after the step.
                return closure(*args, **kwargs)
            if calls and not update.bad:
                with self._shield:
                    recorder.step.end()  # The weights have moved since the last evaluation.
            update.evaluation, calls = calls, calls + 1
            recorder.update = None
            recorder.leave(place)
            try:
                loss = closure(*args, **kwargs)
            finally:
                recorder.enter()
                recorder.update = update
            self._gate(recorder, update)
            if update.dropped:
                raise _Dropped(loss)
            return loss

        return checked_closure

    def _gate(
        self,
        recorder: Recorder,
        update: Update,
        scale: Tensor | None = None,
        as_stock: bool = False,
    ) -> None:
        """Returns with the update dropped, with its gradients repaired, or to let it go ahead."""
        history, reads, auditor, is_asked = update.history, self._reads, self._auditor, False
        may_wait = reads.in_flight or not history.on_host
        holds = may_wait and self._deferred.prepare(update, is_audited=auditor.is_due)
        try:
            if not self._run.active:
                return
            update.recorded, parameters = recorder.step, parameters_of(update.optimizer)
            update.note_rate()
            is_scaled = scale is not None or "found_inf" in vars(update.optimizer)
            if (
                is_scaled
                or reads.queued
                or not self._measurer.is_plainly_healthy(update, parameters)
            ):
                with recorder.unrecorded():
                    questions = self._measurer.ask(update, scale)
                    if holds:
                        self._deferred.hold(update, questions)
                    else:
                        judge, is_asked = partial(self._judge, update, questions, as_stock), True
                        reads.add(Topic.UPDATE, Read(questions.flat(), judge))
        except Exception as error:
            self._run.process.fail(error)
            return
        if is_asked:
            reads.flush(*Topic)  # Outside `try`: a bad index is raised in the program.
        try:
            if (update.summary.loss or 0) > history.ceiling:
                self._on_spike(update)
            if update.step >= history.next_ceiling:
                renew_ceiling(history)
            if history.fragile or update.step >= history.next_known_good:
                self._keep_copies(update, parameters)
            if auditor.is_due and not (
                update.skipped
                or update.evaluation
                or update.bad
                or update.dropped
                or history.ruined
            ):
                auditor.before_update(recorder, update, parameters)
        except Exception as error:
            self._run.process.fail(error)

    def _on_spike(self, update: Update) -> None:
        is_whole = not (update.skipped or update.evaluation or update.dropped or update.bad)
        if is_whole and not update.history.ruined and (finding := self._auditor.on_spike(update)):
            with self._recorders.unrecorded():
                self._core.policy.drop_spike(update, finding)

    def _judge(
        self, update: Update, questions: Questions, as_stock: bool, arrived: Arrived
    ) -> None:
        reading = self._measurer.conclude(update, questions, arrived.numbers)
        if reading.bad and update.evaluation and update.diagnosis is None:
            update.trial_weight_norm = values.exact_norm(update.parameters())
        self._core.judge_gradients(update, reading, is_last_chance=as_stock)

    def _keep_copies(self, update: Update, parameters: list[Tensor]) -> None:
        history = update.history
        if update.backup or update.bad or update.skipped or update.dropped:
            return
        with self._recorders.unseen():
            if update.step >= history.next_known_good:
                history.keep_known_good(update, parameters)
            places = (place for place in history.fragile if place < len(parameters))
            if any(parameters[place].grad is not None for place in places):
                update.backup = Backup(parameters, update.optimizer)

    def _after(self, recorder: Recorder, update: Update) -> None:
        history = update.history
        if update.dropped and update.backup and not update.trusted:
            with recorder.unrecorded():
                update.backup.restore()  # A subclass went on after its `super().step()`.
        if not (
            history.ruined or update.skipped or update.dropped or update.cannot_spoil_weights()
        ):
            self._weights.after(update)
        if self._core.look_for_recovery(update, is_sharded=bool(history.rank_group)):
            history.bounded_until = 0
        if not update.retried:
            self._close(recorder, update)

    def _close(self, recorder: Recorder, update: Update) -> None:
        self._core.advance(update)
        self._run.count_update()
        if private.backward_task() >= 0:
            self._run.process.not_checked("silent faults in updates made inside backward")
        else:
            self.end_step(recorder, update)
