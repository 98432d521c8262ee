"""Tells the core of gradients that never reach a parameter, or are never cleared."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.audit.check import Check, Step
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.record.tape import Call, Slot
from firstfault.observations.ineffective import Break, Cut
from firstfault.training.audits import Norms
from firstfault.training.checks import gradients


class Gradients(gradients.UnreachedParameters, Check):
    def before_update(self, step: Step) -> None:
        if private.has_peers():
            return
        super().before_update(step)
        trainable = [parameter for parameter in step.parameters if not parameter.stop_gradient]
        missing = self.missing(step, trainable)
        if not missing:
            return
        if step.norms and step.history.is_empty:  # Paddle's mean over no label is 0, not NaN.
            self.suspect(step, step.update.parameters, trainable=len(step.norms), all_zero=True)
            return
        reaches_any = any(map(_has_gradient, self.audit.used()))
        if reaches_any and not step.norms:
            return  # The optimizer holds another model, which is the orphans' finding.
        self.suspect(
            step,
            missing,
            trainable=len(trainable),
            cause=_cut_behind(missing, self.audit.recorder.tape.select(step.passes)),
            called_backward=bool(self.run.backward_passes),
            loss_is_cut=bool(step.passes) and not (step.norms or reaches_any),
        )

    def _needs_gradient(self, step: Step, parameter: Tensor) -> bool:
        if _has_gradient(parameter):
            return step.history.is_empty
        write = self.program.last_write(parameter)
        return write is None or write.serial <= step.history.created_as

    def _once_reached(self, optimizer: Any) -> Iterable[Tensor]:
        return filter(_has_gradient, private.parameters(optimizer))  # Clearing leaves zeros.


def _has_gradient(parameter: Tensor) -> bool:
    return private.gradient(parameter) is not None


def _cut_behind(parameters: list[Tensor], lineage: list[Call]) -> Break | None:
    """The call at which the loss, though it depends on these, loses their gradient."""
    wanted, reached = set(map(id, parameters)), set[Slot]()
    for call in lineage:
        if any(s in reached or (s.is_parameter and id(s.pinned) in wanted) for s in call.inputs):
            is_detach = call.kernel.name == "detach" and call.kernel.kind is not Kind.FLAG
            if is_detach or (not call.grad and call.site):
                module = Names().layer(call.layer.layer) if call.layer else None
                cut = Cut.DETACHED if call.grad else Cut.NO_GRAD
                return Break(cut=cut, maker=call.maker(), module=module)
            reached.update(call.outputs)
    return None


class StaleSums(gradients.StaleSums, Check):
    def before_backward(self, call: Call) -> None:
        if any(left.used for left in self._leftovers.values()):
            self.before_pass(call.site, gradient_norms(self.audit.held()))

    def before_update(self, step: Step) -> None:
        if step.passes and (left := self._leftovers.get(step.history)) and not left.is_first_look:
            self.after_pass([key for key, norm in step.norms.items() if norm != left.used.get(key)])
        super().before_update(step)

    def after_update(self, update: Update) -> None:
        if left := self._leftovers.get(update.history):  # The optimizer may clip them in place.
            left.used = gradient_norms(update.parameters)
        super().after_update(update)

    def _may_have_been_set(self, step: Step, stale: list[Tensor]) -> bool:
        cleared = self.program.cleared
        since = step.update.history.updated_as
        return any(cleared.get(id(parameter), 0) >= since for parameter in stale)


def gradient_norms(parameters: Iterable[Tensor]) -> Norms:
    gradients = {id(p): private.gradient(p) for p in parameters if not p.stop_gradient}
    return {key: values.norm([found]) for key, found in gradients.items() if found is not None}
