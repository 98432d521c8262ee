"""The tripwire: check the gradients before each update, and the weights after it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from firstfault.frameworks.torch import measuring, private, values
from firstfault.frameworks.torch.ledger import Backup, Ledger, Update
from firstfault.frameworks.torch.measuring import Reading
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.weight_checks import WeightCheck, WeightChecks
from firstfault.watched import pulse, sites
from firstfault.watched.identity import IdentityMap

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

# A gradient that overflows at this scale is not one that scaling can save.
COLLAPSED_SCALE = 2.0**-10


class _Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure, with the closure's result."""


class Updates:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._shield = watcher.process.shield
        self.ledgers: IdentityMap[Ledger] = IdentityMap()
        self.latest: Ledger | None = None
        self.applied = 0
        self.weights = WeightChecks(watcher)

    def register(self, optimizer: Any, frame: FrameType | None) -> Ledger:
        name, now = type(optimizer).__name__, self._watcher.parameters.tick()
        return self.ledgers.put(optimizer, Ledger(name, sites.user_site(frame), now))

    def has_unseen_steps(self) -> bool:
        return any(
            optimizer.state and not ledger.step for optimizer, ledger in self.ledgers.items()
        )

    def step(self, step: Callable[..., Any], is_stock: bool, args: Any, kwargs: Any) -> Any:
        """Run an optimizer's own `step`. The recorder has been entered, and Dynamo is off."""
        watcher = self._watcher
        recorder = watcher.local.recorder
        outer: Update | None = recorder.update
        if outer is None and recorder.tracer and recorder.tracer.sandbox:
            return None  # A replay never updates.
        update = None
        try:
            if outer is None and watcher.active and not recorder.stands_aside():
                update = self._begin(recorder, args[0], is_stock)
        except Exception as error:
            watcher.process.fail(error)
        if update is None:
            if outer and outer.bad and is_stock:
                self._gate(recorder, outer, trusted=True)  # The subclass has had its chance.
                if outer.dropped:
                    return None
            return step(*args, **kwargs)
        recorder.update, result = update, None
        try:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            given, named = args, kwargs
            if not callable(closure):
                self._gate(recorder, update, update.trusted)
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
            if watcher.active:
                self._after(recorder, update)
        except Exception as error:
            watcher.process.fail(error)
        if update.retried and update.line_search is not None:
            with self._shield:
                recorder.end_step()
            return self.step(step, is_stock, args, kwargs)
        if update.retried:  # The gradients are there; a closure would add them a second time.
            self.step(step, is_stock, args[:1], {})
        return result

    def skipped(self, optimizer: Any, scale: Tensor) -> None:
        """A GradScaler saw an overflow and did not call the optimizer."""
        watcher = self._watcher
        recorder = watcher.local.recorder
        update = None
        with self._shield:
            if watcher.active and not recorder.stands_aside():
                while self.ledgers.get(optimizer) is None and hasattr(optimizer, "optimizer"):
                    optimizer = optimizer.optimizer  # Accelerate and Lightning wrap it.
                update = self._begin(recorder, optimizer, trusted=False)
        if update:
            self._gate(recorder, update, trusted=False, scale=scale)
            with self._shield:
                self._close(recorder, update)

    def _begin(self, recorder: Recorder, optimizer: Any, trusted: bool) -> Update:
        watcher = self._watcher
        ledger = self.latest = self.ledgers.get(optimizer) or self.register(optimizer, None)
        site = sites.user_site(recorder.stepped_from or sys._getframe(3))
        update = Update(ledger, site, optimizer, trusted)
        if watcher.manual.in_progress:
            watcher.manual.finish(recorder)
        if not ledger.step:
            ledger.updated_at = site
            watcher.policy.before_first_update(update)
        elif ledger.ruined:
            watcher.policy.look_for_recovery(ledger.trial)
        watcher.process.mark(site)
        watcher.process.pulse.cells[pulse.STEP] = ledger.step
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
                    recorder.end_step()  # The weights have moved since the last evaluation.
            update.evaluation, calls = calls, calls + 1
            recorder.update = None
            recorder.leave(place)
            try:
                loss = closure(*args, **kwargs)
            finally:
                recorder.enter()
                recorder.update = update
            # A line search may try a point that overflows, and step back from it.
            is_trial = False
            with self._shield:
                is_trial = calls > 1 and bool(update.line_search)
            self._gate(recorder, update, update.trusted and not is_trial)
            if update.dropped:
                raise _Dropped(loss)
            return loss

        return checked_closure

    def _gate(
        self, recorder: Recorder, update: Update, trusted: bool, scale: Tensor | None = None
    ) -> None:
        watcher, optimizer, ledger = self._watcher, update.optimizer, update.ledger
        bad_index = False
        latch = watcher.latch
        holds = bool(latch.unchecked or not ledger.on_host) and latch.prepare(recorder, update)
        try:
            if not watcher.active:
                return
            parameters = parameters_of(optimizer)
            # A GradScaler calls a fused optimizer despite an overflow, and tells it so.
            is_scaled = scale is not None or "found_inf" in vars(optimizer)
            if (
                is_scaled
                or self.weights.unread
                or not measuring.is_plainly_healthy(watcher, recorder, update, parameters)
            ):
                with watcher.aside():
                    bad_index = self._examine(recorder, update, parameters, trusted, scale, holds)
            else:
                ledger.skipped_bad_losses = 0
                update.note_rate()
            if ledger.fragile or update.step >= ledger.next_calm:
                self._keep_copies(update, parameters)
            if watcher.audit.is_due and not (
                update.skipped or update.evaluation or update.bad or bad_index or ledger.ruined
            ):
                watcher.audit.before_update(recorder, update, parameters)
        except Exception as error:
            watcher.process.fail(error)
        if bad_index:
            watcher.guard.settle()

    def _keep_copies(self, update: Update, parameters: list[Tensor]) -> None:
        ledger = update.ledger
        if update.backup or update.bad or update.skipped or update.dropped:
            return
        with private.without_torch_function(), self._watcher.aside():
            if update.step >= ledger.next_calm:
                ledger.keep_calm(update, parameters)
            places = (place for place in ledger.fragile if place < len(parameters))
            if any(parameters[place].grad is not None for place in places):
                update.backup = Backup(parameters, update.optimizer)

    def _examine(
        self,
        recorder: Recorder,
        update: Update,
        parameters: list[Tensor],
        trusted: bool,
        scale: Tensor | None,
        holds: bool,
    ) -> bool:
        """Returns whether the index guard has tripped."""
        watcher, attributes = self._watcher, vars(update.optimizer)
        offered = {
            "overflow": attributes.get("found_inf"),
            "scale": attributes.get("grad_scale") if scale is None else scale,
        }
        extras = {name: value for name, value in offered.items() if isinstance(value, Tensor)}
        earlier = self.weights.take()
        norms = earlier.norms if earlier else ()
        questions = measuring.ask(watcher, recorder, update, parameters, extras, norms)
        update.note_rate()
        if holds:
            watcher.latch.hold(update, questions, earlier)
            return False
        numbers = measuring.read(watcher, questions)
        reading = measuring.conclude(watcher, recorder, update, questions, numbers)
        self.judge(recorder, update, reading, earlier, trusted, is_skipped=scale is not None)
        return reading.bad_index

    def judge(
        self,
        recorder: Recorder,
        update: Update,
        reading: Reading,
        earlier: WeightCheck | None,
        trusted: bool = True,
        is_skipped: bool = False,
    ) -> None:
        watcher, scaler = self._watcher, reading.extras
        if earlier:
            self.weights.judge(earlier, reading.earlier, stopping=True)
        if reading.bad_index:
            return
        update.skipped = is_skipped or bool(scaler.get("overflow"))
        if update.skipped or "scale" in scaler:
            update.record["gradient_norm"] = None  # Scaled, and so of no use in a history.
        if update.skipped:
            collapsed = scaler.get("scale", 1.0) < COLLAPSED_SCALE
            watcher.suspicions.after_skip(recorder, update, reading, collapsed)
            return
        parameters = parameters_of(update.optimizer)
        if watcher.peers:
            watcher.peers.before_update(recorder, update, parameters, reading)
        if reading.bad:
            self._on_bad_gradients(recorder, update, parameters, reading.bad, trusted)
        else:
            update.ledger.skipped_bad_losses = 0
            watcher.suspicions.after_clean_gradients(recorder, update, reading)

    def _on_bad_gradients(
        self,
        recorder: Recorder,
        update: Update,
        parameters: list[Tensor],
        bad: list[Tensor],
        trusted: bool,
    ) -> None:
        if update.diagnosis is None:
            update.bad = bad
            update.trial_weight_norm = values.exact_norm(parameters) if update.evaluation else None
        policy = self._watcher.policy
        if trusted or update.ledger.ruined:
            policy.on_bad_gradients(recorder, update, has_moved=bool(update.evaluation))
            return
        if update.backup is None:
            update.backup = Backup(parameters, update.optimizer)
        if update.evaluation and update.diagnosis is None:  # Later, this trial point will be gone.
            update.diagnosis = self._watcher.suspicions.diagnose_trial(recorder, update)

    def _after(self, recorder: Recorder, update: Update) -> None:
        ledger = update.ledger
        if update.dropped and update.backup and not update.trusted:
            with self._watcher.aside():
                update.backup.restore()  # A subclass went on after its `super().step()`.
        if not (ledger.ruined or update.skipped or update.dropped or update.cannot_spoil_weights()):
            self.weights.after(update)
        if (ruins := self._watcher.policy.ruins).ever and ledger in ruins:
            ledger.tame_until = 0
            self._watcher.policy.after_update(update)
        if not update.retried:
            self._close(recorder, update)

    def _close(self, recorder: Recorder, update: Update) -> None:
        watcher = self._watcher
        update.ledger.step += 1
        watcher.count_update(update.ledger.step)
        if private.backward_task() >= 0:
            watcher.process.gap("silent faults in updates made inside backward")
            return
        watcher.end_step(recorder)
        watcher.audit.after_update(recorder, update)

    def settle(self, *, stopping: bool) -> None:
        """Read the last update's weights now, where that was put off."""
        self.weights.settle(stopping=stopping)
