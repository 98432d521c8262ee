"""Updates written by hand: a write to a parameter that has a fresh gradient and no optimizer."""

from __future__ import annotations

import math
import weakref
from functools import partial

from torch import Tensor, nn

from firstfault.frameworks.torch.audit.auditor import Auditor
from firstfault.frameworks.torch.base import device, structure, values
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.guard.measuring import Measurer, Questions
from firstfault.frameworks.torch.guard.updates import UpdateGuard
from firstfault.frameworks.torch.program.optimizers import Backup, Optimizers, Update
from firstfault.frameworks.torch.record.pending_reads import Arrived, PendingReads, Read, Topic
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.frameworks.torch.record.step import RecordedStep
from firstfault.frameworks.torch.record.tape import Call
from firstfault.training.run import Run
from firstfault.training.updates import Updates


class ManualUpdates:
    def __init__(
        self,
        run: Run,
        optimizers: Optimizers,
        reads: PendingReads,
        measurer: Measurer,
        guard: UpdateGuard,
        auditor: Auditor,
        core: Updates[Update],
    ) -> None:
        self._run = run
        self._optimizers = optimizers
        self._reads = reads
        self._measurer = measurer
        self._guard = guard
        self._auditor = auditor
        self._core = core

    def before_write(
        self, recorder: Recorder, call: Call, targets: list[Tensor], operands: list[Tensor]
    ) -> None:
        assigns, target = call.function.name in Ops.ASSIGNMENT, targets[0]
        if not (
            recorder.step.last_backward and (assigns or call.function.name in Ops.UPDATE_ARITHMETIC)
        ):
            return
        if recorder.hand_update is None and not self._is_update(recorder.step, target):
            return
        with recorder.unrecorded():
            update: Update = recorder.hand_update or self._begin(recorder, call, target)
            # On an accelerator, each of these would be one more wait.
            if not update.bad and not device.is_at_hand(target):
                return
            if math.isfinite(sum(values.read(values.start_norms(operands)))):
                return
            for operand in operands:
                kinds = values.kinds_in(operand)
                # Assigning an infinity is how a constraint is set.
                is_bad = values.NAN in kinds or (kinds and (update.bad or not assigns))
                if not is_bad or (values.kinds_in(target) == kinds and not update.bad):
                    continue
                if not (update.dropped or update.history.ruined):
                    recorder.tape.capture_state(operand)
                    value = weakref.ref(operand)
                    self._core.policy.on_bad_gradients(
                        update, has_moved=not update.bad, value=value
                    )
                if update.dropped:  # The write cannot be held back; `finish` undoes it.
                    operand.data.nan_to_num_(0.0, 0.0, 0.0)

    def finish(self, recorder: Recorder) -> None:
        """Nothing marks the end of such an update but the next use of the weights."""
        if update := recorder.hand_update:
            recorder.set_hand_update(None)
            if update.dropped and update.backup:
                with recorder.unrecorded():
                    update.backup.restore()
            self._core.look_for_recovery(update)
            self._core.advance(update)
            self._guard.end_step(recorder, update)

    def _is_update(self, step: RecordedStep, parameter: Tensor) -> bool:
        backward = step.last_backward
        asked_for = backward and any(ref() is parameter for ref in backward.inputs)
        if parameter.grad is None and not asked_for:
            return False
        if len(self._optimizers) and not isinstance(parameter, nn.Parameter):
            return False  # An input that is being searched for, such as an adversarial example.
        return self._optimizers.holding(parameter) is None

    def _begin(self, recorder: Recorder, call: Call, first: Tensor) -> Update:
        history = self._optimizers.of_hand_update(first, partial(_leaves, recorder))
        update = Update(history, call.site, recorder.step)
        update.by_hand = self._optimizers.by_hand
        recorder.set_hand_update(update)
        history.baseline = None  # So that the weights are measured every time.
        self._core.begin(update)
        questions = self._measurer.ask(update)
        judge = partial(self._judge, update, questions)
        self._reads.add(Topic.UPDATE, Read(questions.flat(), judge))
        self._reads.flush(Topic.UPDATE, Topic.RESULTS)
        if self._auditor.is_due and not (update.bad or history.ruined):
            self._auditor.before_update(recorder, update, update.parameters())
        self._run.count_update()
        return update

    def _judge(self, update: Update, questions: Questions, arrived: Arrived) -> None:
        """Bad gradients are no fault yet: the program may clean them as it writes."""
        reading = self._measurer.conclude(update, questions, arrived.numbers)
        history = update.history
        update.bad = reading.bad
        if not history.ruined and (reading.bad or self._run.intervenes):
            update.backup = Backup(update.parameters())
        if not (history.ruined or reading.bad):
            if not history.tolerated and update.step:
                history.finite_at = update.step - 1
            self._core.nans.before_update(update, reading)


def _leaves(recorder: Recorder) -> list[Tensor]:
    found: list[Tensor] = []
    for call in recorder.tape.calls:
        found += [tensor for ref in call.inputs if (tensor := ref()) is not None]
        if call.function.kind is Kind.MODULE:
            module: nn.Module
            for module in modules_in(call.args[:1]):
                found += structure.parameters_in(module)
    return [tensor for tensor in found if tensor.requires_grad and values.is_trained_leaf(tensor)]
