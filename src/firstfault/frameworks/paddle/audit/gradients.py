"""Gradients that never reach a parameter, and gradients that are never cleared."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.audit.check import AuditContext, Check
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.program.optimizers import OptimizerHistory, Update
from firstfault.frameworks.paddle.record.tape import Call, Slot
from firstfault.observations.dialect import PADDLE
from firstfault.observations.ineffective import Break, Cut, MissingGradients
from firstfault.observations.misuse import StaleGradients
from firstfault.rules.ineffective.gradients import judge_missing
from firstfault.rules.misuse import judge_stale
from firstfault.watched import sites

_EXAMINED = 3  # The update of each optimizer at which the cause is looked for.
_STALE_IN_A_ROW = 4
_FEWEST_EMPTY = 8  # Updates. Fewer may be a test of the loop.


class Gradients(Check):
    """A cut may be the first phase of a plan, so the verdict waits for the end."""

    rules = ("ineffective/no-gradient", "ineffective/loss")

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._suspects: dict[OptimizerHistory, tuple[MissingGradients, list[Tensor]]] = {}

    def before_update(self, update: Update, listening: ExitStack) -> None:
        if update.step != _EXAMINED or private.has_peers():
            return
        self.audit.checked(*self.rules)
        trainable = [p for p in private.parameters(update.optimizer) if not p.stop_gradient]
        missing = [
            p for p in trainable if private.gradient(p) is None and not self._is_moved(p, update)
        ]
        if not missing:
            return
        tape, names = self.audit.recorder.tape, Names()
        used = [slot.pinned for slot in tape.now.slots.values() if slot.is_parameter]
        reaches_any = any(private.gradient(parameter) is not None for parameter in used)
        if reaches_any and not update.parameters:
            return  # The optimizer holds another model, which is the orphans' finding.
        cut = _cut_behind(missing, tape.select(update.passes))
        seen = MissingGradients(
            step=update.step,
            updates=_EXAMINED + 1,
            missing=names.labels(missing),
            trainable=len(trainable),
            cause=_described(cut, names) if cut else None,
            called_backward=bool(self.run.backward_passes),
            loss_is_cut=bool(update.passes) and not (update.parameters or reaches_any),
            backward_at=sites.location_of(update.passes[-1].site) if update.passes else None,
            update_at=sites.location_of(update.site),
            created_at=sites.location_of(update.history.created_at),
            dialect=PADDLE,
        )
        self._suspects[update.history] = (seen, missing)

    def before_backward(self, call: Call) -> None:
        self._drop_the_reached()

    def after_update(self, update: Update) -> None:
        self._drop_the_reached()

    def finish(self) -> None:
        self._drop_the_reached()
        for seen, _ in self._suspects.values():
            self.audit.say(judge_missing(seen))

    def _is_moved(self, parameter: Tensor, update: Update) -> bool:
        """By the program itself, as a moving average is."""
        write = self.program.last_write(parameter)
        return write is not None and write.serial > update.history.created_as

    def _drop_the_reached(self) -> None:
        self._suspects = {
            history: suspect
            for history, suspect in self._suspects.items()
            if all(private.gradient(parameter) is None for parameter in suspect[1])
        }


def _described(cut: Call, names: Names) -> Break:
    module = names.layer(cut.layer.layer) if cut.layer else None
    return Break(cut=Cut.DETACHED if cut.grad else Cut.NO_GRAD, maker=cut.maker(), module=module)


def _cut_behind(parameters: list[Tensor], lineage: list[Call]) -> Call | None:
    """The call at which the loss, though it depends on these, loses their gradient."""
    wanted, reached = set(map(id, parameters)), set[Slot]()
    for call in lineage:
        if any(s in reached or (s.is_parameter and id(s.pinned) in wanted) for s in call.inputs):
            is_detach = call.kernel.name == "detach" and call.kernel.kind is not Kind.FLAG
            if is_detach or (not call.grad and call.site):
                return call
            reached.update(call.outputs)
    return None


class EmptyLoss(Check):
    """Paddle's mean over no label is 0, where PyTorch's is NaN."""

    rules = ("ineffective/no-gradient",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._suspects: dict[OptimizerHistory, MissingGradients] = {}

    def after_update(self, update: Update) -> None:
        history = update.history
        if not history.is_empty:
            self._suspects.pop(history, None)
        elif update.step == _EXAMINED and not private.has_peers():
            self._suspects[history] = MissingGradients(
                step=update.step,
                updates=_EXAMINED + 1,
                missing=Names().labels(update.parameters),
                trainable=len(update.parameters),
                all_zero=True,
                loss_is_zero=True,
                backward_at=sites.location_of(update.passes[-1].site) if update.passes else None,
                created_at=sites.location_of(history.created_at),
                dialect=PADDLE,
            )

    def finish(self) -> None:
        for history, seen in self._suspects.items():
            if history.is_empty and history.step >= _FEWEST_EMPTY:
                self.audit.say(judge_missing(seen))


class StaleSums(Check):
    rules = ("misuse/stale-gradients",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._left: dict[
            OptimizerHistory, tuple[Any, float]
        ] = {}  # Parameters, and their gradients' norm.
        self._inherited: dict[OptimizerHistory, list[float]] = {}  # That norm, at each pass since.
        self._streaks: dict[OptimizerHistory, list[float]] = {}

    def before_backward(self, call: Call) -> None:
        for history, (parameters, _) in self._left.items():
            if len(self._inherited[history]) < _STALE_IN_A_ROW:
                self._inherited[history].append(_norm(parameters))

    def before_update(self, update: Update, listening: ExitStack) -> None:
        history, cleared = update.history, self.program.cleared
        left, inherited = self._left.pop(history, None), self._inherited.pop(history, [])
        streak = self._streaks.pop(history, [])
        if left is None or not (inherited and update.passes):
            return
        self.audit.checked(*self.rules)
        was_cleared = any(cleared.get(id(p), 0) >= history.updated_as for p in left[0])
        if was_cleared or inherited[0] != left[1] or not all(inherited):
            return
        streak = self._streaks[history] = [*streak, update.summary.gradient_norm or 0.0]
        if len(streak) == _STALE_IN_A_ROW:
            seen = StaleGradients(
                step=update.step,
                names=Names().labels(update.parameters),
                parameters=len(update.parameters),
                norms=tuple(streak),
                backward_at=sites.location_of(update.passes[-1].site),
                update_at=sites.location_of(update.site),
                cleared_at=None,
                dialect=PADDLE,
            )
            self.audit.say(judge_stale(seen))

    def after_update(self, update: Update) -> None:
        if update.step <= _STALE_IN_A_ROW:
            self._left[update.history] = (update.parameters, _norm(update.parameters))
            self._inherited[update.history] = []


def _norm(parameters: list[Tensor]) -> float:
    return values.norm(found for p in parameters if (found := private.gradient(p)) is not None)
