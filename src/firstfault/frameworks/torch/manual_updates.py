"""Updates written by hand: a write to a parameter that has a fresh gradient and no optimizer."""

from __future__ import annotations

import math
import re
import weakref
from typing import TYPE_CHECKING

from torch import Tensor, nn

from firstfault.frameworks.torch import measuring, structure, values
from firstfault.frameworks.torch.encoding import Ref, modules_in
from firstfault.frameworks.torch.functions import Kind
from firstfault.frameworks.torch.ledger import Backup, Ledger, Update
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.tape import Call
from firstfault.watched.identity import IdentityMap

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

_ARITHMETIC = re.compile(r"(_foreach_)?(add|sub|mul|div|lerp)")
_ASSIGNMENT = re.compile(r"(_foreach_)?copy_|data$|set_")


class ManualUpdates:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._ledger = Ledger(None)
        self._ledgers: IdentityMap[Ledger] = IdentityMap()  # Each model has its own, by parameter.
        self._parameters: dict[int, Ref] = {}
        self._recorder: Recorder | None = None
        self.in_progress: Update | None = None

    def forget_tensors(self) -> None:
        self._parameters, self.in_progress = {}, None
        self._ledgers.clear()

    def parameters(self) -> list[Tensor]:
        return [p for ref in self._parameters.values() if (p := ref()) is not None]

    def before_write(
        self, recorder: Recorder, call: Call, targets: list[Tensor], operands: list[Tensor]
    ) -> None:
        assigns = _ASSIGNMENT.match(call.function.name)
        if not assigns and not _ARITHMETIC.match(call.function.name):
            return
        if self.in_progress is None and not self._is_update(recorder, targets[0]):
            return
        with self._watcher.aside():
            update = self.in_progress or self._begin(recorder, call, targets[0])
            # On an accelerator, each of these would be one more wait.
            if not update.bad and (self._watcher.like_cuda or not targets[0].is_cpu):
                return
            if math.isfinite(sum(values.read(values.start_norms(operands)))):
                return
            for operand in operands:
                kinds = values.kinds_in(operand)
                # Assigning an infinity is how a constraint is set.
                if values.NAN in kinds or (kinds and (update.bad or not assigns)):
                    if values.kinds_in(targets[0]) == kinds and not update.bad:
                        continue
                    if not (update.dropped or update.ledger.ruined):
                        self._watcher.policy.on_bad_gradients(
                            recorder,
                            update,
                            has_moved=not update.bad,
                            operand=self._tape(recorder, operand),
                        )
                    if update.dropped:  # The write cannot be held back; `finish` undoes it.
                        operand.data.nan_to_num_(0.0, 0.0, 0.0)

    @staticmethod
    def _tape(recorder: Recorder, operand: Tensor) -> Ref:
        recorder.tape.capture_state(operand)
        return weakref.ref(operand)

    def _is_update(self, recorder: Recorder, parameter: Tensor) -> bool:
        backward = recorder.last_backward
        asked_for = backward and any(ref() is parameter for ref in backward.inputs)
        if parameter.grad is None and not asked_for:
            return False
        optimizers = list(self._watcher.updates.ledgers.items())
        if optimizers and not isinstance(parameter, nn.Parameter):
            return False  # An input that is being searched for, such as an adversarial example.
        return not any(p is parameter for o, _ in optimizers for p in parameters_of(o))

    def _begin(self, recorder: Recorder, call: Call, first: Tensor) -> Update:
        watcher = self._watcher
        known = self._parameters.get(id(first))
        if known is None or known() is not first:
            leaves = [first, *_leaves(recorder)]
            known_ledgers = filter(None, map(self._ledgers.get, leaves))
            self._ledger = next(known_ledgers, Ledger(None, created_as=watcher.parameters.tick()))
            for leaf in leaves:
                self._ledgers.put(leaf, self._ledger)
            self._parameters = {id(p): weakref.ref(p) for p in leaves}
        parameters = self.parameters()
        update = self.in_progress = Update(self._ledger, call.site)
        self._recorder = recorder
        recorder.routines.clear()
        self._ledger.baseline = None  # So that the weights are measured every time.
        watcher.updates.latest = self._ledger
        if not update.step:
            self._ledger.updated_at = call.site
            watcher.policy.before_first_update(update)
        watcher.policy.look_for_recovery(self._ledger.trial)
        reading = measuring.measure(watcher, recorder, update, parameters)
        if reading.bad:
            update.bad = reading.bad
            update.backup = None if self._ledger.ruined else Backup(parameters)
        elif not self._ledger.ruined:
            if watcher.policy.intervenes:
                update.backup = Backup(parameters)
            if not self._ledger.tolerated and update.step:
                self._ledger.finite_at = update.step - 1
            watcher.suspicions.after_clean_gradients(recorder, update, reading)
            if watcher.audit.is_due:
                watcher.audit.before_update(recorder, update, parameters)
        watcher.count_update(update.step)
        return update

    def finish(self, recorder: Recorder) -> None:
        """Nothing marks the end of such an update but the next use of the weights."""
        update = self.in_progress
        if update and recorder is self._recorder:
            self.in_progress = None
            if update.dropped and update.backup:
                with self._watcher.aside():
                    update.backup.restore()
            if self._ledger in self._watcher.policy.ruins:
                self._watcher.policy.after_update(update)
            self._ledger.step += 1
            self._watcher.set_step(self._ledger.step)
            self._watcher.end_step(recorder)
            self._watcher.audit.after_update(recorder, update)


def _leaves(recorder: Recorder) -> list[Tensor]:
    found: list[Tensor] = []
    for call in recorder.tape.calls:
        found += [tensor for ref in call.inputs if (tensor := ref()) is not None]
        if call.function.kind is Kind.MODULE:
            module: nn.Module
            for module in modules_in(call.args[:1]):
                found += structure.parameters_in(module)
    return [tensor for tensor in found if tensor.requires_grad and values.is_trained_leaf(tensor)]
