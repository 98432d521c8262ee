"""Guard a fused optimizer's update without waiting for the device.

Such an optimizer skips its update if its `found_inf` is 1. We set that on the device, from the
gradients, and once set it stays set. The figures follow to the host in their own time. Each step's
tape is kept until they are there, so a fault is still replayed on the weights that it met.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.structure import gradients_of, parameters_of
from firstfault.frameworks.torch.guard.measuring import Measurer, Questions
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.record.pending_reads import Arrived, PendingReads, Read, Topic
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.training.saving import Checkpoints
from firstfault.training.updates import Updates

__tracebackhide__ = True  # For pytest.

_WARY_UPDATES = 256  # After a NaN that did no harm: the next is seen before the weights move on.


class DeferredUpdateCheck:
    def __init__(
        self,
        recorders: Recorders,
        reads: PendingReads,
        measurer: Measurer,
        checkpoints: Checkpoints,
        core: Updates[Update],
    ) -> None:
        self._run = recorders.run
        self._recorders = recorders
        self._reads = reads
        self._measurer = measurer
        self._checkpoints = checkpoints
        self._core = core
        self._closed: Tensor | None = None  # On the device: an update in flight was bad.
        self._wary_for = 0
        settings = self._run.settings
        # No other policy holds an update back. A block may end at any step.
        self._is_allowed = (
            settings.on_fault == "stop" and settings.deep_from is None and not settings.in_process
        )

    def prepare(self, update: Update, *, is_audited: bool) -> bool:
        """Whether to `hold` this update. If not, every earlier one is judged first."""
        may_hold = False
        if not self._reads.in_flight:
            self._closed = None
        with self._run.process.shield:
            may_hold = not is_audited and self._may_hold(update) and self._are_fit(update)
        if may_hold:
            self._reads.poll()
        if may_hold and not self._wary_for:
            return True
        self._reads.wait()
        self._wary_for = max(0, self._wary_for - 1)
        return False

    def _may_hold(self, update: Update) -> bool:
        history = update.history
        return (
            self._is_allowed
            and update.trusted
            and self._recorders.current is self._recorders.main
            and private.can_skip_on_device(update.optimizer)
            and self._run.rank is None
            and not (history.fragile or update.evaluation or self._checkpoints.saves_next_update)
            and history.baseline is not None
            and update.step < history.next_known_good
            and private.backward_task() < 0
        )

    def _are_fit(self, update: Update) -> bool:
        """Whether the gradients are ordinary ones, on the device of the updates in flight."""
        with private.without_torch_function():
            gradients = gradients_of(parameters_of(update.optimizer))
            if not all(
                type(g) is Tensor and g.numel() and values.floats(g) is g for g in gradients
            ):
                return False
            tensors = gradients if self._closed is None else [*gradients, self._closed]
            devices = {tensor.device for tensor in tensors}
        is_one = bool(gradients) and len(devices) == 1
        return is_one and (self._run.settings.like_cuda or devices.pop().type == "cuda")

    def hold(self, update: Update, questions: Questions) -> None:
        """Leave this update for the device to allow."""
        reads, attributes, scalars = self._reads, vars(update.optimizer), questions.scalars
        with private.without_torch_function():
            # A norm can overflow by itself, and a healthy update must never be skipped.
            largest = torch.stack(private.norms(gradients_of(questions.graded), math.inf))
            spoilt = ~largest.isfinite() | torch.stack(scalars["gradients"]).isnan()
            closed, device = spoilt.any(), spoilt.device
            own = overflow = attributes.get("found_inf")  # A GradScaler's.
            if overflow is not None:
                overflow = overflow.to(device, non_blocking=True).reshape(())
                closed &= overflow == 0
            if moves := [
                move.to(device, non_blocking=True) for move in reads.scalars(Topic.INDICES)
            ]:
                closed |= torch.stack(moves).any()
            if self._closed is not None:
                closed |= self._closed
            skip = closed.float() if overflow is None else torch.where(closed, 1.0, overflow)
            scalars["spoilt"] = list(spoilt.float().unbind())
            scalars["results"] = reads.scalars(Topic.RESULTS)
            reads.add(Topic.UPDATE, Read(questions.flat(), partial(self._judge, update, questions)))
            reads.send(device)
        update.held_back, self._closed = 0, closed
        update.flagged = {} if own is None else {"found_inf": own}
        attributes["found_inf"] = skip

    def _judge(self, update: Update, questions: Questions, arrived: Arrived) -> None:
        update.held_back, update.recorded = len(self._reads.in_flight), arrived.step
        reading = self._measurer.conclude(update, questions, arrived.numbers)
        has_bad_result = any(map(math.isnan, questions.sorted(arrived.numbers)["results"]))
        if reading.bad_loss or reading.bad_buffers or has_bad_result:
            self._wary_for = _WARY_UPDATES
        if is_fault := reading.bad and not reading.skipped:
            self._reads.drop_in_flight()
        with _with_gradients(questions.graded if is_fault else []):
            self._core.judge_gradients(update, reading)


@contextmanager
def _with_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """A finding counts the parameters that had gradients. The program has cleared them since."""
    cleared = [p for p in parameters if p.grad is None]
    for parameter in cleared:
        parameter.grad = torch.zeros_like(parameter)
    try:
        yield
    finally:
        for parameter in cleared:
            parameter.grad = None
