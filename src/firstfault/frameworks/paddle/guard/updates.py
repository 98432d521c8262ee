"""The update check: measure the gradients before each update, and the weights after it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import Tensor

from firstfault.frameworks.paddle.audit.auditor import Auditor
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.guard.nans import NanWatch
from firstfault.frameworks.paddle.program.clipping import PaddleClippings
from firstfault.frameworks.paddle.program.optimizers import Backup, OptimizerHistory, Update
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.rules.words import LARGEST
from firstfault.training.history import Reading
from firstfault.training.run import Run
from firstfault.training.updates import Updates
from firstfault.watched import sites

__tracebackhide__ = True  # For pytest.

_LARGEST_BACKUP = 256 * 2**20  # Copied before every update: about 0.1 s on the host.


class _Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure, with the closure's result."""


class UpdateGuard:
    def __init__(
        self,
        run: Run,
        recorder: Recorder,
        program: Program,
        clippings: PaddleClippings,
        nans: NanWatch,
        auditor: Auditor,
        core: Updates[Update],
    ) -> None:
        self._run = run
        self._recorder = recorder
        self._program = program
        self._clippings = clippings
        self._nans = nans
        self._auditor = auditor
        self._core = core

    def step(self, original: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Run an optimizer's own `step` or `minimize`."""
        run, update = self._run, None
        closure = kwargs.get("closure", args[0] if args else None)
        has_closure = isinstance(optimizer, paddle.optimizer.LBFGS) and callable(closure)
        with self._recorder.unrecorded(), ExitStack() as listening:
            try:
                update = self._begin(optimizer)
                if not has_closure:
                    self._gate(update, listening)
            except Exception as error:
                run.process.fail(error)
            if update is None or not run.active:
                return original(optimizer, *args, **kwargs)
            if has_closure:
                args, kwargs = (self._checked(closure, update, listening),), {}
            result: Any = ([], []) if original.__name__ == "minimize" else None
            try:
                if not update.dropped:
                    result = original(optimizer, *args, **kwargs)
            except _Dropped as dropped:
                result = dropped.args[0]
            listening.close()
            try:
                if run.active:
                    self._after(update)
            except Exception as error:
                run.process.fail(error)
            return result

    def _begin(self, optimizer: Any) -> Update:
        program = self._program
        history = program.optimizers.get(optimizer) or program.add_optimizer(optimizer, None)
        update = Update(history, optimizer, sites.here())
        self._core.begin(update)
        if history.baseline != self._recorder.last_write:
            self._take_stock(history, optimizer)
        if history.is_fragile or (history.is_small and self._run.intervenes):
            update.backup = Backup(optimizer)
        return update

    def _take_stock(self, history: OptimizerHistory, optimizer: Any) -> None:
        """Before the first update, and after the program has written to a parameter."""
        parameters, epsilon = private.parameters(optimizer), private.epsilon(optimizer)
        norm, history.baseline = values.norm(parameters), self._recorder.last_write
        history.tolerate(() if norm < math.inf else filter(values.kinds_in, parameters))
        if history.step:
            return
        if private.has_peers():
            self._run.process.not_checked(
                "how the ranks relate, as each Paddle rank is watched alone"
            )
        history.first_weight_norm = norm if norm < math.inf else None
        history.is_small = sum(map(values.size_in_bytes, parameters)) <= _LARGEST_BACKUP
        loses_epsilon = epsilon is not None and any(
            values.rounds_to_zero(epsilon, p) for p in parameters
        )
        is_lbfgs = isinstance(optimizer, paddle.optimizer.LBFGS)
        history.is_fragile = history.is_small and (loses_epsilon or is_lbfgs)

    def _checked(self, closure: Any, update: Update, listening: ExitStack) -> Callable[[], Any]:
        """The gradients that count are those which the closure computes."""
        recorder, calls, update.has_closure = self._recorder, 0, True

        @functools.wraps(closure)
        def checked_closure() -> Any:
            nonlocal calls
            if calls:  # The weights have moved since the last evaluation.
                recorder.tape.turn()
                update.history.updated_as, update.has_moved = recorder.serial, True
            update.evaluation, calls, recorder.busy = calls, calls + 1, False
            try:
                loss = closure()
            finally:
                recorder.busy = True
            if self._run.active:
                with self._run.process.shield:
                    self._gate(update, listening)
            if update.dropped:
                raise _Dropped(loss)
            return loss

        return checked_closure

    def _gate(self, update: Update, listening: ExitStack) -> None:
        history, reading = update.history, self._measure(update)
        if reading.bad and not reading.skipped:
            update.trusted = private.writes_bad_gradients(update.optimizer)
            if update.evaluation:
                update.trial_weight_norm = values.norm(update.parameters)
            if not math.isfinite(update.trial_weight_norm or 0) and not history.tolerated:
                update.bad = ()  # The optimizer's own arithmetic led here.
                return
        self._core.judge_gradients(update, reading)
        if not (reading.bad or reading.skipped):
            history.earlier_passes = tuple(call.serial for call in update.passes)
            if not (update.evaluation or history.ruined):
                is_spike = (update.summary.loss or 0) > history.ceiling
                if is_spike and (finding := self._auditor.on_spike(update)):
                    self._core.policy.drop_spike(update, finding)
                self._auditor.before_update(update, listening)

    def _measure(self, update: Update) -> Reading:
        update.find_gradients()
        step, norm, loss = self._recorder.step, values.norm(update.gradients), self._loss(update)
        summary = self._run.summarise(update, update.summary.loss if loss is None else loss, norm)
        if self._clippings.noted:
            summary.is_clipped = True
            summary.norm_before_clipping = self._clippings.norm_before(update.parameters, norm)
        if not update.evaluation:
            base = private.rate(update.optimizer)
            groups = [group["params"] for group in private.groups(update.optimizer)]
            factors = [private.rate_factor(group[0]) for group in groups if group]
            summary.rate = None if base is None else base * max(factors, default=1.0)
            summary.batch_shape, summary.model_calls = step.batch_shape, step.model_calls
        pairs = () if norm < math.inf else zip(update.parameters, update.gradients, strict=True)
        roots = [slot for call in update.passes for slot in call.args[0]]
        is_skipped, scaler = private.scaler_overflowed(update.optimizer), step.scaler()
        return Reading(
            bad=[parameter for parameter, gradient in pairs if values.kinds_in(gradient)],
            bad_loss=None if math.isfinite(summary.loss or 0) else roots,
            bad_buffers=step.spoiled_statistics() if is_skipped or norm < math.inf else (),
            skipped=is_skipped,
            scale=private.loss_scale(scaler) if is_skipped and scaler is not None else 1.0,
        )

    def _loss(self, update: Update) -> float | None:
        """Also finds the backward passes that made this update's gradients."""
        step, tape, parameters = self._recorder.step, self._recorder.tape, update.parameters
        cleared = self._program.cleared.get(id(parameters[0]), 0) if parameters else 0
        since = max(update.history.updated_as, cleared)
        own = list(itertools.takewhile(lambda done: done.serial > since, reversed(step.passes)))
        update.was_scaled |= any(done.is_scaled for done in own)
        update.passes = tape.passes({done.serial for done in own})
        update.is_whole = len(update.passes) == len(own) and tape.lost_until <= since
        losses = [loss for serial, loss, _ in own if loss is not None and serial > step.began_as]
        return sum(float(loss.item()) for loss in losses) if losses else None

    def _after(self, update: Update) -> None:
        history, update.has_moved = update.history, True
        if not (update.skipped or update.dropped or history.ruined):
            self._check_weights(update)
        self._core.look_for_recovery(update)
        update.close(self._recorder)
        self._core.advance(update)
        if history.step == 1:
            self._nans.remember_set_up()
        self._auditor.after_update(update)
        self._run.count_update()
        self._recorder.end_step()
        self._core.end_step()

    def _check_weights(self, update: Update) -> None:
        history = update.history
        moved = [p for p in update.parameters if id(p) not in history.tolerated]
        norm = values.norm(moved)
        if norm < math.inf:
            update.summary.weight_norm, history.finite_at = norm, update.step
            return
        spoiled = list(filter(values.kinds_in, moved))
        if not update.bad and math.isinf(norm) and _is_bounded(update, spoiled[0]):
            history.tolerated |= dict.fromkeys(map(id, spoiled))  # The program wrote it, unseen.
        else:
            self._core.judge_weights(update, spoiled)


def _is_bounded(update: Update, parameter: Tensor) -> bool:
    """Whether this update is too small to have overflowed."""
    history, summary = update.history, update.summary
    reach = history.earlier_weight_norm + (summary.gradient_norm or 0) * abs(summary.rate or 0)
    return not history.is_fragile and reach < LARGEST[values.dtype_of(parameter)] ** 0.5
