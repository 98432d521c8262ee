"""Non-finite values that ruin no weight: in an evaluation, a skipped update or a buffer."""

from __future__ import annotations

import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref as weak

from torch import Tensor

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.functions import GRADIENT_KINDS, Kind
from firstfault.frameworks.torch.recorder import Recorder
from firstfault.frameworks.torch.tape import Call, dependencies
from firstfault.watched import sites
from firstfault.watched.audit_schedule import is_sampled
from firstfault.watched.verdicts import Weight, tested_nearby

if TYPE_CHECKING:
    from firstfault.frameworks.torch.investigation import Diagnosis, Investigation
    from firstfault.frameworks.torch.ledger import Update
    from firstfault.frameworks.torch.measuring import Reading
    from firstfault.frameworks.torch.watcher import Watcher

_FREE_ATTEMPTS = 3  # After these, a place that yields no finding is replayed ever more rarely.
_PROBED_OUTPUTS = 2
_MOST_UNREAD_PROBES = 32
_SKIPS_IN_A_ROW = 8
_UNSEEN = "The program was not seen to print it, test it or train on it."


class Probe(NamedTuple):
    recorder: Recorder
    call: Call
    output: Ref
    largest: Tensor


class Suspicions:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._attempts: Counter[object] = Counter()
        self._last: dict[object, Diagnosis] = {}
        self._tested: deque[tuple[Ref, int]] = deque(maxlen=8)
        self._accounted: deque[Ref] = deque(maxlen=256)  # Values whose cause has been looked for.
        self.probes: list[Probe] = []
        self._whole_sample: str | None = None
        self._last_read: tuple[Ref, int] | None = None

    def forget_tensors(self) -> None:
        self._tested.clear()
        self._accounted.clear()
        self.probes, self._last_read = [], None

    def probe(self, recorder: Recorder, call: Call, outputs: Sequence[Tensor]) -> None:
        """No update will check what is computed without gradients, so look for a NaN in it now."""
        watcher = self._watcher
        with private.without_torch_function():
            candidates = [t for t in outputs if values.floats(t) is t and t.numel()]
            for tensor in candidates[:_PROBED_OUTPUTS]:
                largest = tensor.amax() if tensor.dim() else tensor  # NaN wins a maximum.
                if watcher.like_cuda or not tensor.is_cpu:
                    self.probes.append(Probe(recorder, call, weak(tensor), largest))
                elif math.isnan(largest.item()):
                    self.probes.append(Probe(recorder, call, weak(tensor), largest))
                    break
            else:
                if len(self.probes) < _MOST_UNREAD_PROBES:
                    return
        self.settle_probes(recorder)

    def settle_probes(self, recorder: Recorder) -> None:
        if not self.probes:
            return
        probes, self.probes = self.probes, []
        with self._watcher.aside():
            numbers = values.read(
                [probe.largest for probe in probes], together=self._watcher.like_cuda
            )
            for (owner, call, ref, _), number in zip(probes, numbers, strict=True):
                if math.isnan(number) and owner is recorder:
                    self._on_bad_output(recorder, call, ref)

    def _on_bad_output(self, recorder: Recorder, call: Call, ref: Ref) -> None:
        lineage = dependencies(recorder.tape.calls, [call], [])
        inherited = self._is_accounted(lineage) or self._watcher.policy.inheritance.is_in(lineage)
        self._accounted.append(ref)
        if inherited or self._was_tested(recorder):
            return
        found = self._hold(call.site, recorder, None, lambda i: i.value(ref), _UNSEEN, Weight.GRAVE)
        tensor = ref()
        if (
            found
            and tensor is not None
            and tensor.dim()
            and tensor.isnan().reshape(len(tensor), -1).all(1).any()
        ):
            self._whole_sample = found.finding.id

    def after_operation(
        self, recorder: Recorder, call: Call, args: Any, output: Tensor, frame: FrameType
    ) -> None:
        watcher, function = self._watcher, call.function
        verdicts = watcher.verdicts
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is None:
            return
        if function.kind is Kind.TEST:
            if sites.is_users(frame):  # A library's test says nothing of what the user intends.
                self._tested.append((weak(first), self._watcher.model_calls))
                if verdicts.holding and self._was_tested(recorder):
                    verdicts.drop_held()
        elif function.is_loss:
            if not output.requires_grad:
                self.probe(recorder, call, [output])
        elif function.decides:
            if self._whole_sample and verdicts.holding and values.NAN in values.kinds_in(first):
                line = f" at line {call.site.line}" if call.site else ""
                verdict = f"`{function.name}`{line} turned the NaN into an ordinary-looking answer."
                verdicts.convict(self._whole_sample, verdict)
        elif not watcher.model_calls and watcher.set_up.checks_left and not watcher.like_cuda:
            with watcher.aside():
                watcher.set_up.check(call, first, output)

    def after_read(self, recorder: Recorder, tensor: Tensor, result: Any, frame: FrameType) -> None:
        self.settle_probes(recorder)
        kind = type(result)
        if kind is float:
            if result < math.inf:
                return
        elif kind in (int, bool) or (kind is str and "nan" not in result and "inf" not in result):
            return
        with self._watcher.aside():
            kinds = values.kinds_in(tensor)
            # Minus infinity is a masked score, and infinity in an array a distance or a bound.
            if values.NAN in kinds or (values.INF in kinds and tensor.numel() == 1):
                self._on_bad_read(
                    recorder, tensor, math.nan if values.NAN in kinds else math.inf, frame
                )

    def _on_bad_read(
        self, recorder: Recorder, tensor: Tensor, value: float, frame: FrameType
    ) -> None:
        watcher, ref = self._watcher, weak(tensor)
        self._last_read = (ref, watcher.model_calls)
        if self._was_tested(recorder) or tested_nearby(frame):
            watcher.verdicts.drop_held()
            return
        lineage = dependencies(recorder.tape.everything(), [], [ref])
        if watcher.policy.inheritance.is_in(lineage):
            return
        kinds = {call.function.kind for call in lineage}
        is_updated = watcher.updates.latest is not None or len(watcher.updates.ledgers) > 0
        # In a watched block, an optimizer that was made before it is unknown until it steps.
        is_updated |= watcher.process.settings.in_process and recorder.last_backward is not None
        if is_updated and kinds & {Kind.GET_GRAD, *GRADIENT_KINDS}:
            return  # A gradient norm, which overflows in any healthy run with a GradScaler.
        if lineage and not self._is_accounted(lineage):
            made = {id(output) for call in lineage for output in call.outputs}
            trained_on = any(id(root) in made for _, root in recorder.losses)
            if not (trained_on and is_updated):
                watcher.updates.settle(stopping=False)
                may_train = is_updated and any(
                    call.grad and call.training is not False for call in lineage
                )
                weight = Weight.TENTATIVE if may_train and tensor.requires_grad else Weight.GRAVE
                site = sites.user_site(frame)
                self._hold(site, recorder, None, lambda i: i.value(ref), _UNSEEN, weight)
                self._accounted.append(ref)
        watcher.verdicts.listen_for(value)

    def after_clean_gradients(self, recorder: Recorder, update: Update, reading: Reading) -> None:
        policy = self._watcher.policy
        if not (reading.buffers or reading.bad_loss) or self._follows_ruin(recorder, update):
            return
        if reading.buffers:
            self._on_bad_buffers(recorder, update, reading)
        if reading.bad_loss:
            note = "The update's gradients were finite, so no weight was harmed."
            if found := self._on_bad_loss(recorder, update, reading.bad_loss, note, Weight.MILD):
                policy.on_bad_loss(update.ledger, update.step, found.finding.id)

    def _follows_ruin(self, recorder: Recorder, update: Update) -> bool:
        inheritance = self._watcher.policy.inheritance
        return update.ledger.ruined or inheritance.follows_ruin(recorder.tape)

    def after_skip(
        self, recorder: Recorder, update: Update, reading: Reading, collapsed: bool
    ) -> None:
        verdicts, ledger = self._watcher.verdicts, update.ledger
        if self._follows_ruin(recorder, update):
            return
        if reading.buffers:
            self._on_bad_buffers(recorder, update, reading)
        ledger.skipped_bad_losses = ledger.skipped_bad_losses + 1 if reading.bad_loss else 0
        found = None
        if reading.bad_loss:
            note = "The GradScaler skipped that update, and the program went on."
            found = self._on_bad_loss(recorder, update, reading.bad_loss, note, Weight.GRAVE)
        elif collapsed and reading.bad:
            update.bad = reading.bad
            found = self._hold(
                update.site, recorder, update, lambda i: i.gradients(reading.bad), "", Weight.GRAVE
            )
        if found and (collapsed or ledger.skipped_bad_losses >= _SKIPS_IN_A_ROW):
            verdicts.escalate(
                found.finding.id,
                "The GradScaler keeps skipping updates, and no scale cures this. The program went "
                "on.",
            )

    def _on_bad_loss(
        self, recorder: Recorder, update: Update, loss: Ref, note: str, weight: Weight
    ) -> Diagnosis | None:
        lineage = dependencies(recorder.tape.calls, [], [loss])
        self._accounted.extend(output for call in lineage[-16:] for output in call.outputs)
        if self._was_tested(recorder):
            return None
        return self._hold(
            (update.site, weight), recorder, update, lambda i: i.value(loss), note, weight
        )

    def _on_bad_buffers(self, recorder: Recorder, update: Update, reading: Reading) -> None:
        verdicts, policy = self._watcher.verdicts, self._watcher.policy
        found = self._investigate(recorder, update, lambda i: i.buffers(reading.buffers))
        if found and found.matters:
            verdicts.publish(
                found.finding, "No weight was harmed, and the program went on.", found.birth
            )
            if policy.mends_buffers(recorder, update, found.finding):
                return
            for birth in found.explains:
                verdicts.explain(birth)
        for habits in recorder.trained.values():
            for module, name, _ in reading.buffers:
                habits.buffers.pop((id(module), name), None)  # It stays bad; once is enough.

    def account_for(self, recorder: Recorder) -> None:
        """The fault of this step has been reported, so its results raise no new suspicion."""
        alive = (ref for call in recorder.tape.calls for ref in call.outputs if ref() is not None)
        self._accounted.extend(alive)

    def diagnose_trial(self, recorder: Recorder, update: Update) -> Diagnosis | None:
        if self._follows_ruin(recorder, update) or not self._is_due((update.site, "trial")):
            return None
        return self._investigate(recorder, update, lambda i: i.gradients(update.bad))

    def last_noticed(self) -> Ref | None:
        """A non-finite value that the program tested or read since it last called a model."""
        now = self._watcher.model_calls
        for ref, when in reversed(self._tested):
            if when == now and (tensor := ref()) is not None and values.kinds_in(tensor):
                return ref
        return self._last_read[0] if self._last_read and self._last_read[1] == now else None

    def before_failing_exit(self) -> None:
        """The program gives up, as in `if not math.isfinite(loss): sys.exit(1)`."""
        watcher = self._watcher
        if not watcher.active or watcher.verdicts.stopped or not tested_nearby(sys._getframe()):
            return
        with watcher.aside():
            ref, recorder = self.last_noticed(), watcher.local.recorder
            if ref is None or watcher.policy.inheritance.follows_ruin(recorder.tape, [ref]):
                return
            if found := self._investigate(recorder, None, lambda i: i.value(ref)):
                watcher.verdicts.publish(found.finding, "The program tested the value and gave up.")

    def _hold(
        self,
        place: object,
        recorder: Recorder,
        update: Update | None,
        inquire: Callable[[Investigation], Diagnosis],
        note: str,
        weight: Weight,
    ) -> Diagnosis | None:
        verdicts = self._watcher.verdicts
        found = self._last.get(place)
        if found and verdicts.knows(found.finding.id):
            verdicts.recurred(found.finding.id)
            return found
        found = self._investigate(recorder, update, inquire) if self._is_due(place) else None
        if found is None or not found.matters:
            return None
        self._last[place] = found
        verdicts.hold(found.finding, note, found.birth, weight)
        return found

    def _is_due(self, place: object) -> bool:
        attempt = self._attempts[place] = self._attempts[place] + 1
        return is_sampled(attempt, _FREE_ATTEMPTS)

    def _investigate(
        self,
        recorder: Recorder,
        update: Update | None,
        inquire: Callable[[Investigation], Diagnosis],
    ) -> Diagnosis | None:
        from firstfault.frameworks.torch.investigation import investigate_aside

        return investigate_aside(self._watcher, recorder, update, inquire)

    def _is_accounted(self, lineage: list[Call]) -> bool:
        accounted = set(map(id, self._accounted))
        return any(
            id(ref) in accounted for call in lineage for ref in (*call.inputs, *call.outputs)
        )

    def _was_tested(self, recorder: Recorder) -> bool:
        """Whether the user tested a bad result. Masking the NaNs of a data set is not that."""
        now = self._watcher.model_calls
        recent = (
            ref for ref, when in self._tested if when == now and id(ref) not in recorder.tape.pins
        )
        with self._watcher.aside():
            return any((t := ref()) is not None and values.kinds_in(t) for ref in recent)
