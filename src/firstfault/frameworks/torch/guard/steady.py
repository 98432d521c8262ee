"""The short way for an update in a pause, when it is just like one that was checked in full.

On a step of a millisecond, each line of Python that has left the processor's cache costs a
thousandth. So this is flat, and leaves whatever can wait to the next update that goes the long way.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from firstfault.frameworks.torch.audit.auditor import Auditor
from firstfault.frameworks.torch.base.private import function_modes
from firstfault.frameworks.torch.guard.measuring import host_norm
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.observations.summary import StepSummary
from firstfault.training.clipping import Clippings

_FURTHER_UPDATES = 24  # Beyond a taped step's bound, which is far from any overflow even so.
_item = Tensor.item  # Not the wrapper that a pause puts there.


class SteadyUpdates:
    def __init__(self, program: Program, clippings: Clippings, auditor: Auditor) -> None:
        self._run, self._auditor, self._clippings = auditor.run, auditor, clippings
        self._optimizers, self._written = program.optimizers, program.parameters

    def passes(self, recorder: Recorder, optimizer: Any) -> bool:
        """Whether a stock optimizer's update is healthy and bounded. It is then counted as made."""
        history, step = self._optimizers.get(optimizer), recorder.step
        if (
            history is None
            or not history.bounded_until
            or history.step >= history.bounded_until + _FURTHER_UPDATES
            or history.step >= history.next_known_good
            or history.step + 1 >= history.next_fingerprint
            or not history.on_host
            or step.trained
            or step.scaled
            or self._clippings.noted
            or function_modes()
        ):
            return False
        parameters, rate, loss = [], 0.0, 0.0
        for group in optimizer.param_groups:
            parameters += group["params"]
            if type(own := group["lr"]) is not float:
                return False
            rate = own if own > rate else rate
        if history.baseline != (len(parameters), self._written.writes):
            return False
        norm = host_norm(history, [grad for p in parameters if (grad := p.grad) is not None])
        for part, _ in step.losses:
            loss += _item(part)
        auditor, run = self._auditor, self._run
        if not (
            0 < norm <= history.bounded_norm
            and 0 < rate <= history.bounded_rate
            and loss - loss == 0
            and loss <= history.ceiling
            and not (auditor.is_due or auditor.streams.is_armed)
            and auditor.schedule.pass_by()
        ):
            return False
        summary = StepSummary(history.step)
        summary.loss, summary.gradient_norm = loss if step.losses else None, norm
        summary.rate, summary.batch_shape = rate, step.batch_shape
        summary.model_calls = step.model_calls
        run.pass_update(history, summary)
        step.losses.clear()
        step.batch_shape, step.model_calls = None, 0
        return True
