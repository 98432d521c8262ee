"""Look for non-finite values that no update will meet: in an evaluation, or as they are read."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.operations import GRADIENT_KINDS, Kind
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.pending_reads import Arrived, PendingReads, Read, Topic
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.frameworks.torch.record.step import RecordedStep
from firstfault.frameworks.torch.record.tape import Call, dependencies
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.training.diagnosis import Diagnosis
from firstfault.training.reporter import Gravity
from firstfault.training.unconfirmed import UnconfirmedNans
from firstfault.watched import sites

_PROBED_OUTPUTS = 2  # A model's loss and its scores come first; then come caches and hidden states.
_MOST_UNREAD = 32  # Results on a device, before we wait for them: the tape must still hold them.


class NanWatch:
    def __init__(
        self,
        replayer: Replayer,
        program: Program,
        reads: PendingReads,
        nans: UnconfirmedNans[Update],
    ) -> None:
        self._run = replayer.run
        self._recorders = replayer.recorders
        self._replayer = replayer
        self._program, self._inheritance = program, program.inheritance
        self._reads, self._nans = reads, nans
        self._whole_sample: str | None = None  # The finding on a result with a sample all NaN.

    def on_result(self, call: Call, outputs: Sequence[Tensor]) -> None:
        with private.without_torch_function():
            candidates = [t for t in outputs if values.floats(t) is t and t.numel()]
            for tensor in candidates[:_PROBED_OUTPUTS]:
                largest = tensor.amax() if tensor.dim() else tensor  # NaN wins a maximum.
                is_at_hand = tensor.is_cpu and not self._run.settings.like_cuda
                if not is_at_hand or math.isnan(largest.item()):
                    judge = partial(self._judge, self._recorders.current, call, weakref.ref(tensor))
                    self._reads.add(Topic.RESULTS, Read([largest], judge))
                    if is_at_hand:
                        break
            else:
                if self._reads.count(Topic.RESULTS) < _MOST_UNREAD:
                    return
        self._reads.flush(Topic.RESULTS)

    def _judge(self, owner: Recorder, call: Call, ref: Ref, arrived: Arrived) -> None:
        step, inheritance = arrived.step, self._inheritance
        if not math.isnan(arrived.numbers[0]) or owner is not self._recorders.current:
            return
        lineage = dependencies(step.tape.calls, [call], [])
        is_known = (
            step.is_accounted or inheritance.is_accounted(lineage) or inheritance.is_in(lineage)
        )
        inheritance.account_for([ref])
        if is_known or self._nans.was_tested():
            return
        found, tensor = self._hold(call.site, step, ref, Gravity.GRAVE), ref()
        if not found or tensor is None or not tensor.dim():
            return
        if tensor.isnan().reshape(len(tensor), -1).all(1).any():
            self._whole_sample = found

    def on_operation(self, call: Call, first: Tensor, output: Tensor, frame: FrameType) -> None:
        run, function, set_up = self._run, call.function, self._program.set_up
        if function.kind is Kind.TEST:
            if sites.is_users(frame):  # A library's test says nothing of what the user intends.
                self._nans.on_test(weakref.ref(first))
        elif function.decides:
            if self._whole_sample and run.reporter.holding and values.NAN in values.kinds_in(first):
                self._nans.on_decision(self._whole_sample, function.name, call.site)
        elif not run.model_calls and set_up.checks_left and not run.settings.like_cuda:
            with self._recorders.unrecorded():
                set_up.check(call, first, output)

    def after_read(self, tensor: Tensor, result: Any, frame: FrameType) -> None:
        kind = type(result)
        if kind is float:
            if result < math.inf:
                return
        elif kind in (int, bool) or (kind is str and "nan" not in result and "inf" not in result):
            return
        with self._recorders.unrecorded():
            kinds = values.kinds_in(tensor)
            # Minus infinity is a masked score, and infinity in an array a distance or a bound.
            is_bad = values.NAN in kinds or (values.INF in kinds and tensor.numel() == 1)
        if is_bad:
            value = math.nan if values.NAN in kinds else math.inf
            ref, site = weakref.ref(tensor), sites.user_site(frame)
            with private.without_torch_function():
                look = partial(self._look_at_read, ref, tensor.requires_grad, site)
            self._nans.on_bad_read(ref, value, frame, look)

    def _look_at_read(self, ref: Ref, needs_grad: bool, site: sites.Site | None) -> None:
        run, step = self._run, self._replayer.step
        with self._recorders.unrecorded():
            lineage = dependencies(step.tape.everything(), [], [ref])
            if self._inheritance.is_in(lineage):
                return
            is_updated = run.latest is not None or len(self._program.optimizers) > 0
            # In a watched block, an optimizer that was made before it is unknown until it steps.
            is_updated |= run.settings.in_process and step.last_backward is not None
            if is_updated and {c.function.kind for c in lineage} & {Kind.GET_GRAD, *GRADIENT_KINDS}:
                return  # A gradient norm, which overflows in any healthy run with a GradScaler.
            made = {id(output) for call in lineage for output in call.outputs}
            is_trained_on = is_updated and any(id(root) in made for _, root in step.losses)
            if lineage and not (is_trained_on or self._inheritance.is_accounted(lineage)):
                self._reads.flush(Topic.WEIGHTS, may_raise=False)
                may_train = is_updated and any(c.grad and c.training is not False for c in lineage)
                gravity = Gravity.TENTATIVE if may_train and needs_grad else Gravity.GRAVE
                self._hold(site, step, ref, gravity)
                self._inheritance.account_for([ref])

    def _hold(self, place: object, step: RecordedStep, ref: Ref, gravity: Gravity) -> str | None:
        def diagnose() -> Diagnosis | None:
            from firstfault.frameworks.torch.diagnose.nonfinite import investigate

            return investigate(self._replayer.of(step), self._program, lambda i: i.value(ref))

        return self._nans.hold(place, diagnose, gravity)
