"""The tripwire: check the gradients before each update, and the weights after it."""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor

from firstfault.frameworks.paddle import private, unclipped, values
from firstfault.frameworks.paddle.ledger import Backup, Ledger, Update
from firstfault.frameworks.paddle.tape import Call
from firstfault.rules.words import LARGEST
from firstfault.watched import pulse, sites
from firstfault.watched.identity import IdentityMap

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_MOST_PASSES = 1024
_LARGEST_BACKUP = 256 * 2**20
_IS_TEST = 5  # The place of `is_test` among the arguments of `batch_norm`.


class _Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure, with the closure's result."""


class Updates:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._recorder = watcher.recorder
        self.ledgers: IdentityMap[Ledger] = IdentityMap()
        self.latest: Ledger | None = None
        self.backward_passes = 0
        self.cleared: dict[int, int] = {}  # When each parameter's gradient last was, by its id.
        # BatchNorm's statistics, each with a copy from before this step's forward.
        self.statistics: dict[int, tuple[Tensor, Tensor]] = {}
        self.scaler: Callable[[], Any] = lambda: None
        self._passes: deque[tuple[int, Tensor | None, bool]] = deque(maxlen=_MOST_PASSES)
        self._scaled: tuple[weakref.ref[Tensor], Tensor] | None = None
        self._batch_shape: tuple[int, ...] | None = None
        self._model_calls = 0
        self._turned_as = 0  # The serial number of the last call before any update.

    def forget_tensors(self) -> None:
        self.statistics, self._scaled = {}, None
        self._passes.clear()

    def on_optimizer(self, args: Any, kwargs: Any, result: None) -> None:
        self._register(args[0], sites.here())
        self._watcher.audit.on_optimizer(args[0])

    def on_clear(self, args: Any, kwargs: Any, result: None) -> None:
        if isinstance(args[0], private.Parameter):
            self.cleared[id(args[0])] = self._recorder.serial

    def on_scale(self, args: Any, kwargs: Any, scaled: Any) -> None:
        loss = args[1] if len(args) > 1 else kwargs["var"]
        if scaled is not loss and isinstance(scaled, Tensor):
            self.scaler, self._scaled = weakref.ref(args[0]), (weakref.ref(scaled), loss.detach())

    def on_model_call(self, args: Any) -> None:
        self._model_calls += 1
        if self._batch_shape is None and args and isinstance(args[0], Tensor):
            self._batch_shape = tuple(args[0].shape)

    def before_backward(self, call: Call, args: Any) -> None:
        root, is_scaled = args[0][0], False
        if self._scaled and self._scaled[0]() is root:
            root, is_scaled = self._scaled[1], True
        is_loss = math.prod(root.shape) == 1 and root.is_dense() and values.is_float(root)
        self._passes.append((call.serial, root.detach() if is_loss else None, is_scaled))
        self.backward_passes += 1
        self._watcher.process.mark(call.site)
        self._recorder.tape.now.passes.append(call)
        self._watcher.audit.before_backward(call)

    def before_batch_norm(self, call: Call, args: Any) -> None:
        if len(args) > _IS_TEST and args[_IS_TEST] is False:
            for tensor in values.leaves(args[1:3]):
                if id(tensor) not in self.statistics and len(self.statistics) < _MOST_PASSES:
                    self.statistics[id(tensor)] = (tensor, values.copy_of(tensor))

    def restore_statistics(self) -> None:
        for live, kept in self.statistics.values():
            values.overwrite(live, kept)

    def step(self, original: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Run an optimizer's own `step` or `minimize`."""
        watcher, update = self._watcher, None
        closure = kwargs.get("closure", args[0] if args else None)
        has_closure = isinstance(optimizer, paddle.optimizer.LBFGS) and callable(closure)
        with self._recorder.aside(), ExitStack() as listening:
            try:
                update = self._begin(optimizer)
                if not has_closure:
                    self._gate(update, listening)
            except Exception as error:
                watcher.process.fail(error)
            if update is None or not watcher.active:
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
                if watcher.active:
                    self._after(update)
            except Exception as error:
                watcher.process.fail(error)
            return result

    def _register(self, optimizer: Any, site: sites.Site | None) -> Ledger:
        self._recorder.serial += 1
        ledger = Ledger(type(optimizer).__name__, site, self._recorder.serial)
        return self.ledgers.put(optimizer, ledger)

    def _begin(self, optimizer: Any) -> Update:
        process = self._watcher.process
        ledger = self.latest = self.ledgers.get(optimizer) or self._register(optimizer, None)
        update = Update(ledger, optimizer, sites.here())
        ledger.updated_at = update.site
        if not ledger.step:
            self._watcher.policy.before_first_update(update)
        elif ledger.ruined:
            self._watcher.policy.ruins.refresh(ledger.trial)
        process.mark(update.site)
        process.pulse.cells[pulse.STEP] = ledger.step
        if ledger.baseline != self._recorder.last_write:
            self._take_stock(ledger, optimizer)
        if ledger.is_fragile or (ledger.is_small and self._watcher.policy.intervenes):
            update.backup = Backup(optimizer)
        return update

    def _take_stock(self, ledger: Ledger, optimizer: Any) -> None:
        """Before the first update, and after the program has written to a parameter."""
        parameters, epsilon = private.parameters(optimizer), private.epsilon(optimizer)
        norm, ledger.baseline = values.norm(parameters), self._recorder.last_write
        ledger.tolerated = {id(p) for p in parameters if not norm < math.inf and values.kinds_in(p)}
        if ledger.step:
            return
        if private.has_peers():
            self._watcher.process.gap("how the ranks relate, as each Paddle rank is watched alone")
        ledger.first_weight_norm = norm if norm < math.inf else None
        ledger.is_small = sum(map(values.size_in_bytes, parameters)) <= _LARGEST_BACKUP
        loses_epsilon = epsilon is not None and any(
            values.rounds_to_zero(epsilon, p) for p in parameters
        )
        is_lbfgs = isinstance(optimizer, paddle.optimizer.LBFGS)
        ledger.is_fragile = ledger.is_small and (loses_epsilon or is_lbfgs)

    def _checked(self, closure: Any, update: Update, listening: ExitStack) -> Callable[[], Any]:
        """The gradients that count are those which the closure computes."""
        recorder, calls = self._recorder, 0

        @functools.wraps(closure)
        def checked_closure() -> Any:
            nonlocal calls
            if calls:  # The weights have moved since the last evaluation.
                recorder.tape.turn()
                update.ledger.updated_as = recorder.serial
            update.evaluation, calls, recorder.busy = calls, calls + 1, False
            try:
                loss = closure()
            finally:
                recorder.busy = True
            if self._watcher.active:
                with self._watcher.process.shield:
                    self._gate(update, listening)
            if update.dropped:
                raise _Dropped(loss)
            return loss

        return checked_closure

    def _gate(self, update: Update, listening: ExitStack) -> None:
        watcher, ledger = self._watcher, update.ledger
        update.find_gradients()
        norm = values.norm(update.gradients)
        self._take_down(update, norm)
        if private.scaler_overflowed(update.optimizer):
            update.skipped, update.record["gradient_norm"] = True, None
            watcher.suspicions.after_skip(update)
        elif norm < math.inf:
            ledger.skipped_bad_losses = 0
            ledger.earlier_passes = tuple(call.serial for call in update.passes)
            watcher.suspicions.after_clean_gradients(update)
            if not (update.evaluation or ledger.ruined):
                watcher.audit.before_update(update, listening)
        else:
            pairs = zip(update.parameters, update.gradients, strict=True)
            update.bad = [parameter for parameter, found in pairs if values.kinds_in(found)]
            if update.evaluation:
                update.trial_weight_norm = values.norm(update.parameters)
            if not math.isfinite(update.trial_weight_norm or 0) and not ledger.tolerated:
                update.bad = ()  # The optimizer's own arithmetic led here.
            elif update.line_search and update.evaluation:  # It may step back from this point.
                update.diagnosis = update.diagnosis or watcher.suspicions.diagnose_trial(update)
            elif private.writes_bad_gradients(update.optimizer) or ledger.ruined:
                watcher.policy.on_bad_gradients(update, has_moved=bool(update.evaluation))
            elif update.backup is None:  # It may clean them; the weights will tell.
                update.backup = Backup(update.optimizer)

    def _take_down(self, update: Update, norm: float) -> None:
        ledger, tape, record = update.ledger, self._recorder.tape, update.record
        if self._watcher.saver.draft:
            self._watcher.saver.before_update()
        cleared = self.cleared.get(id(update.parameters[0]), 0) if update.parameters else 0
        since, serials, losses = max(ledger.updated_as, cleared), set(), []
        for serial, loss, is_scaled in reversed(self._passes):
            if serial <= since:
                break
            serials.add(serial)
            update.was_scaled |= is_scaled
            if loss is not None and serial > self._turned_as:
                losses.append(float(loss.item()))
        update.passes = tape.passes(serials)
        update.is_whole = len(update.passes) == len(serials) and tape.lost_until <= since
        record["loss"] = sum(losses) if losses else record["loss"]
        record["gradient_norm"] = norm
        unclipped.take_down(self._watcher, update, norm)
        if not update.evaluation:
            base = private.rate(update.optimizer)
            groups = [group["params"] for group in private.groups(update.optimizer)]
            factors = [private.rate_factor(group[0]) for group in groups if group]
            record["rate"] = None if base is None else base * max(factors, default=1.0)
            record["batch_shape"], record["model_calls"] = self._batch_shape, self._model_calls
            ledger.history.append(record)
            ledger.first_rate = ledger.first_rate if update.step else record["rate"]

    def _after(self, update: Update) -> None:
        watcher, ledger = self._watcher, update.ledger
        if not (update.skipped or update.dropped or ledger.ruined):
            self._check_weights(update)
        if ledger in watcher.policy.ruins:
            watcher.policy.after_update(update)
        self.close(update)
        if ledger.step == 1:
            watcher.suspicions.remember_set_up()
        watcher.metrics.rows.append(
            (ledger.created_as, watcher.loaders.counter.number, update.record)
        )
        watcher.audit.after_update(update)
        watcher.end_step(ledger.step)

    def close(self, update: Update) -> None:
        update.ledger.step += 1
        update.ledger.updated_as = self._turned_as = self._recorder.serial
        self.statistics, self._batch_shape, self._model_calls = {}, None, 0

    def _check_weights(self, update: Update) -> None:
        ledger, policy = update.ledger, self._watcher.policy
        moved = [p for p in update.parameters if id(p) not in ledger.tolerated]
        norm = values.norm(moved)
        if norm < math.inf:
            update.record["weight_norm"], ledger.finite_at = norm, update.step
        elif update.bad:
            policy.on_bad_gradients(update, has_moved=True)
        else:
            spoiled = list(filter(values.kinds_in, moved))
            if math.isinf(norm) and _is_tame(update, spoiled[0]):
                ledger.tolerated |= set(map(id, spoiled))  # The program wrote it, unseen.
            else:
                policy.on_spoiled_weights(update, spoiled)


def _is_tame(update: Update, parameter: Tensor) -> bool:
    """Whether this update is too small to have overflowed."""
    record, history = update.record, update.ledger.history
    before = (history[-2].get("weight_norm") if len(history) > 1 else None) or 0.0
    reach = before + (record["gradient_norm"] or 0) * abs(record.get("rate") or 0)
    return not update.ledger.is_fragile and reach < LARGEST[values.dtype_of(parameter)] ** 0.5
