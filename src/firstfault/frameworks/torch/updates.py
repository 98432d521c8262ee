"""The tripwire: check the gradients before each update, and the weights after it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.identity import IdentityMap
from firstfault.frameworks.torch.ledger import Backup, Ledger
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.watch import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.investigation import Diagnosis
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

# A gradient that overflows at this scale is not one that scaling can save.
COLLAPSED_SCALE = 2.0**-10
_MOST_DIAGNOSED_STOPS = 20


@dataclass
class Update:
    """One attempt at an update."""

    ledger: Ledger
    site: sites.Site | None
    optimizer: Any = None
    trusted: bool = True  # PyTorch's own step, which is known to write a bad gradient.
    evaluation: int = 0
    skipped: bool = False
    record: dict[str, Any] = field(default_factory=dict)
    bad: list[Tensor] = field(default_factory=list)  # Parameters whose gradients were bad.
    backup: Backup | None = None
    diagnosis: Diagnosis | None = None
    line_search: bool | None = None
    trial_weight_norm: float | None = None

    def __post_init__(self) -> None:
        self.step = self.ledger.step

    @property
    def place(self) -> str:
        return f" at line {self.site.line}" if self.site else ""


@dataclass
class _WeightCheck:
    update: Update
    parameters: list[Tensor]
    norms: list[Tensor]


class Updates:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._shield = watcher.process.shield
        self.ledgers: IdentityMap[Ledger] = IdentityMap()
        self.latest: Ledger | None = None
        self.applied = 0
        self._unread: _WeightCheck | None = None
        self._stops = 0

    def register(self, optimizer: Any, frame: FrameType | None) -> Ledger:
        return self.ledgers.put(optimizer, Ledger(type(optimizer).__name__, sites.user_site(frame)))

    def has_unseen_steps(self) -> bool:
        return any(
            o.state and not getattr(self.ledgers.get(o), "step", 0) for o in self.ledgers.keys()
        )

    def step(self, step: Callable[..., Any], compiler: Any, args: Any, kwargs: Any) -> Any:
        watcher = self._watcher
        recorder = watcher.local.recorder
        outer: Update | None = recorder.update
        if outer is None and recorder.tracer and recorder.tracer.sandbox:
            return None  # A replay never updates.
        update = None
        with self._shield:
            if outer is None and watcher.active and not recorder.stands_aside():
                update = self._begin(args[0], step)
        if update is None:
            if outer and outer.backup and _is_stock(step):
                self._gate(recorder, outer, trusted=True)  # The subclass has had its chance.
            private.set_frame_compiler(compiler)
            return step(*args, **kwargs)
        place = recorder.enter()
        recorder.update = update
        try:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            if not callable(closure):
                self._gate(recorder, update, update.trusted)
            elif "closure" in kwargs:
                kwargs = {**kwargs, "closure": self._checked(closure, recorder, update, place)}
            else:
                args = (args[0], self._checked(closure, recorder, update, place), *args[2:])
            private.set_frame_compiler(compiler)
            result = step(*args, **kwargs)
            private.set_frame_compiler(None)
            self.applied += 1
            recorder.update = None
            with self._shield:
                if watcher.active:
                    self._after(recorder, update)
        finally:
            recorder.update = None
            recorder.leave(place)
        with self._shield:
            if watcher.active and not recorder.depth:
                watcher.consider_deep()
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
                update = self._begin(optimizer, None)
        if update:
            self._gate(recorder, update, trusted=False, scale=scale)
            with self._shield:
                self.close(recorder, update)
                watcher.consider_deep()

    def _begin(self, optimizer: Any, step: Callable[..., Any] | None) -> Update:
        ledger = self.latest = self.ledgers.get(optimizer) or self.register(optimizer, None)
        update = Update(ledger, sites.user_site(sys._getframe(2)), optimizer, _is_stock(step))
        group = optimizer.param_groups[0] if optimizer.param_groups else {}
        if "line_search_fn" in group:
            update.line_search = group["line_search_fn"] is not None
        self._watcher.manual.finish(self._watcher.local.recorder)
        self._watcher.process.mark(update.site)
        self._watcher.set_step(ledger.step)
        return update

    def _checked(
        self, closure: Callable[..., Any], recorder: Recorder, update: Update, place: int
    ) -> Callable[..., Any]:
        """The gradients that count are those which the closure computes."""
        calls = 0

        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            if recorder.update is not update:  # Kept, and called after the step.
                return closure(*args, **kwargs)
            if calls and not update.backup:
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
            self._gate(recorder, update, update.trusted and not (update.line_search and calls > 1))
            return loss

        return checked_closure

    def _gate(
        self, recorder: Recorder, update: Update, trusted: bool, scale: Tensor | None = None
    ) -> None:
        watcher = self._watcher
        bad_index = False
        with self._shield, watcher.aside():
            if watcher.active:
                bad_index = self._check(recorder, update, trusted, scale)
        if bad_index:
            watcher.guard.settle()

    def _check(
        self, recorder: Recorder, update: Update, trusted: bool, scale: Tensor | None
    ) -> bool:
        """Returns whether the index guard has tripped."""
        watcher, optimizer = self._watcher, update.optimizer
        parameters = parameters_of(optimizer)
        # A GradScaler calls a fused optimizer despite an overflow, and tells it so.
        overflow = vars(optimizer).get("found_inf")
        fused_scale = vars(optimizer).get("grad_scale")
        extras = [
            t for t in (overflow, fused_scale if scale is None else scale) if isinstance(t, Tensor)
        ]
        reading = self.measure(recorder, update, parameters, extras)
        if reading.bad_index:
            return True
        rates = [g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), float | int)]
        update.record["rate"] = max(rates, default=None)
        update.skipped = scale is not None or (
            isinstance(overflow, Tensor) and bool(reading.extras[0])
        )
        if update.skipped:
            update.record["gradient_norm"] = None
            has_scale = scale is not None or isinstance(fused_scale, Tensor)
            collapsed = has_scale and reading.extras[-1] < COLLAPSED_SCALE
            watcher.suspicions.after_skip(recorder, update, reading, collapsed)
        elif not reading.bad:
            update.ledger.skipped_bad_losses = 0
            watcher.suspicions.after_clean_gradients(recorder, update, reading)
        else:
            self._on_bad_gradients(recorder, update, parameters, reading, trusted)
        return False

    def _on_bad_gradients(
        self,
        recorder: Recorder,
        update: Update,
        parameters: list[Tensor],
        reading: Reading,
        trusted: bool,
    ) -> None:
        if update.diagnosis is None:
            update.bad = reading.bad
            update.trial_weight_norm = values.exact_norm(parameters) if update.evaluation else None
        if trusted:
            self.stop(recorder, update, before=update.backup is None and not update.evaluation)
        if update.backup is None:
            update.backup = Backup(parameters)
        if update.evaluation and update.diagnosis is None:  # Later, this trial point will be gone.
            update.diagnosis = self._watcher.suspicions.diagnose_trial(recorder, update)

    def measure(
        self, recorder: Recorder, update: Update, parameters: list[Tensor], extras: list[Tensor]
    ) -> Reading:
        """Everything that this update needs to know, in one wait for the device."""
        watcher, ledger = self._watcher, update.ledger
        unread, self._unread = self._unread, None
        baseline = (len(parameters), watcher.parameters.writes)
        with private.without_torch_function():
            gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
            buffers = [
                slot for habits in recorder.trained.values() for slot in habits.live_buffers()
            ]
            groups = [
                values.start_norms(gradients),
                [loss for loss, _ in recorder.losses],
                values.start_norms(buffer for *_, buffer in buffers) if buffers else [],
                values.start_norms(parameters) if ledger.baseline != baseline else [],
                unread.norms if unread else [],
                watcher.guard.flags(),
                [extra.reshape(()) for extra in extras],
            ]
            numbers = iter(values.read([t for g in groups for t in g], together=watcher.like_cuda))
        norms, losses, buffer_norms, weights, earlier, flags, rest = (
            [next(numbers) for _ in group] for group in groups
        )
        if not any(flags):
            watcher.guard.pending.clear()
        if unread:
            self._judge_weights(unread, earlier, stopping=True)
        if len(norms) < len(gradients):
            watcher.process.gap("gradients on a device or of a kind that cannot be read")
        reading = Reading(extras=rest, bad_index=any(flags))
        norm = math.hypot(*norms)
        if not math.isfinite(norm):
            reading.bad = [p for p in parameters if p.grad is not None and values.kinds_in(p.grad)]
            norm = values.exact_norm(gradients)
        if not math.isfinite(sum(buffer_norms)):
            reading.buffers = [slot for slot in buffers if values.kinds_in(slot[2])]
        if not math.isfinite(total := sum(losses)):
            pairs = zip(recorder.losses, losses, strict=True)
            reading.bad_loss = next((ref for (_, ref), v in pairs if not math.isfinite(v)), None)
        if weights:
            ledger.baseline = baseline
            if ledger.first_weight_norm is None:
                ledger.first_weight_norm = math.hypot(*weights)
            ledger.tolerate(
                () if math.isfinite(sum(weights)) else filter(values.kinds_in, parameters)
            )
        if not update.record:
            ledger.history.append(update.record)
        update.record.update(
            step=update.step,
            loss=total if losses else None,
            gradient_norm=norm if norms else None,
            batch_shape=recorder.batch_shape,
            model_calls=recorder.model_calls,
        )
        if update.optimizer is None and weights:
            norm = math.hypot(*weights)
            update.record["weight_norm"] = (
                norm if norm < math.inf else values.exact_norm(parameters)
            )
        return reading

    def _after(self, recorder: Recorder, update: Update) -> None:
        if not update.skipped:
            with self._watcher.aside():
                tolerated = update.ledger.tolerated
                with private.without_torch_function():
                    parameters = parameters_of(update.optimizer)
                    moved = [p for p in parameters if p.grad is not None and id(p) not in tolerated]
                    check = _WeightCheck(update, moved, values.start_norms(moved))
                on_host = not self._watcher.like_cuda and all(norm.is_cpu for norm in check.norms)
                if on_host or update.backup:
                    self._judge_weights(check, values.read(check.norms), stopping=True)
                else:
                    self._unread = check  # Read with the next gradients, so as not to wait twice.
        self.close(recorder, update)

    def close(self, recorder: Recorder, update: Update) -> None:
        update.ledger.step += 1
        self._watcher.count_update(update.ledger.step)
        if private.backward_task() < 0:
            self._watcher.suspicions.settle_probes(recorder)
            recorder.end_step()

    def settle(self, *, stopping: bool) -> None:
        """Read the last update's weights now, where that was put off."""
        unread, self._unread = self._unread, None
        if unread:
            with self._watcher.aside():
                self._judge_weights(unread, values.read(unread.norms), stopping)

    def _judge_weights(self, check: _WeightCheck, norms: list[float], stopping: bool) -> None:
        update, watcher = check.update, self._watcher
        norm = update.record["weight_norm"] = math.hypot(*norms)
        spoiled = [] if math.isfinite(norm) else list(filter(values.kinds_in, check.parameters))
        if not spoiled:
            update.ledger.finite_at = update.step
            if not math.isfinite(norm):
                update.record["weight_norm"] = values.exact_norm(check.parameters)
            return
        if update.backup:
            update.backup.restore()
            self.stop(watcher.local.recorder, update, before=False)
        from firstfault.frameworks.torch.optimizer_arithmetic import diagnose_update

        finding = diagnose_update(watcher, update, spoiled)
        if finding is None:
            update.ledger.tolerate(filter(values.kinds_in, parameters_of(update.optimizer)))
        elif stopping:
            aftermath = f"Stopped after the update{update.place}; the weights are already spoiled."
            watcher.verdicts.stop(finding, aftermath)
        else:
            watcher.verdicts.publish(finding, "The program ended with these weights.")

    def stop(
        self, recorder: Recorder, update: Update, *, before: bool, operand: Any = None
    ) -> NoReturn:
        from firstfault.frameworks.torch.investigation import Investigation

        self._stops += 1
        diagnosis = update.diagnosis
        if diagnosis is None and self._stops <= _MOST_DIAGNOSED_STOPS:
            investigation = Investigation(self._watcher, recorder, update, ending=True)
            diagnosis = (
                investigation.gradients(update.bad) if update.bad else investigation.value(operand)
            )
        if before:
            aftermath = f"Stopped before the update{update.place}; it changed no weight."
        elif update.evaluation:
            aftermath = (
                f"Stopped inside the update{update.place}; the weights are at a trial point."
            )
        elif update.backup:
            aftermath = (
                f"Stopped at the update{update.place}; the weights were put back as they were."
            )
        else:
            aftermath = f"Stopped inside the update{update.place}, before it wrote the bad value."
        self._watcher.verdicts.stop(diagnosis.finding if diagnosis else None, aftermath)


@dataclass
class Reading:
    extras: list[float]
    bad_index: bool
    bad: list[Tensor] = field(default_factory=list)  # Parameters with non-finite gradients.
    buffers: list[tuple[torch.nn.Module, str, Tensor]] = field(default_factory=list)
    bad_loss: Any = None


def _is_stock(step: Callable[..., Any] | None) -> bool:
    """Rprop uses only the gradient's sign; an optimizer from elsewhere may clean it."""
    module = getattr(step, "__module__", None) or ""
    return module.startswith("torch.optim.") and module != "torch.optim.rprop"
