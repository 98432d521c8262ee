"""Non-finite values that ruin no weight: in an evaluation, a skipped update or a statistic."""

from __future__ import annotations

import math
import re
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from paddle import Tensor

from firstfault.frameworks.paddle import private, values
from firstfault.frameworks.paddle.kernels import Kind
from firstfault.frameworks.paddle.ledger import Update
from firstfault.frameworks.paddle.recorder import Failure
from firstfault.frameworks.paddle.tape import Call, Slot
from firstfault.observations.common import Maker
from firstfault.watched import sites
from firstfault.watched.audit_schedule import is_sampled
from firstfault.watched.endings import message_of
from firstfault.watched.identity import IdentityMap
from firstfault.watched.verdicts import Weight, tested_nearby

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.investigation import Diagnosis, Investigation
    from firstfault.frameworks.paddle.watcher import Watcher

TESTS = ("isnan", "isinf", "isfinite")
DECISIONS = ("argmax", "argmin", "topk")

_FREE_ATTEMPTS = 3  # After these, a place that yields no finding is replayed ever more rarely.
_SKIPS_IN_A_ROW = 8
_COLLAPSED_SCALE = 2.0**-10  # A gradient that overflows at this scale is not one it can save.
_UNSEEN = "The program was not seen to print it, test it or train on it."
# This only says where to look. A finding needs the bad value itself.
_OF_VALUES = re.compile(r"\bnans?\b|\binf\b|finite|probabilit|converge|definite|interval", re.I)

Inquire = Callable[["Investigation"], "Diagnosis"]


class Suspicions:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._recorder = watcher.recorder
        self.set_up_births: IdentityMap[Maker] = IdentityMap()
        self._attempts: Counter[object] = Counter()
        self._last: dict[object, str] = {}  # The finding that each place gave.
        self._noticed: deque[tuple[weakref.ref[Tensor], int, bool]] = deque(maxlen=8)

    def remember_set_up(self) -> None:
        """Data that was spoiled before the loop may be drawn long after the tape has moved on."""
        births: dict[Slot, Call] = {}
        for call in self._recorder.tape.now.calls:
            if call.layer:
                break
            birth = next(filter(None, map(births.get, call.inputs)), None)
            for slot in call.outputs:
                tensor = slot.ref()
                if tensor is not None and slot.pinned is None and values.kinds_in(tensor):
                    # An operand that is gone cannot be shown to have been finite.
                    given = [operand.ref() for operand in call.inputs]
                    is_proved = all(t is not None and not values.kinds_in(t) for t in given)
                    if birth or is_proved or _was_finite(self._watcher, call):
                        births[slot] = birth or call
                        self.set_up_births.put(tensor, births[slot].maker())

    def before_test(self, call: Call, args: Any) -> None:
        if call.is_direct and args:  # A library's test says nothing of what the user intends.
            self._noticed.append((weakref.ref(args[0]), self._watcher.model_calls, True))
            if self._watcher.verdicts.holding and self._was_tested():
                self._watcher.verdicts.drop_held()

    def before_decision(self, call: Call, args: Any) -> None:
        numbers = values.array(args[0]) if args and call.layer is None else None
        if numbers is None or not numbers.ndim or not (numbers != numbers).all(-1).any():
            return
        if not self._was_tested() and (found := self._suspect(args[0], call.site)):
            line = f" at line {call.site.line}" if call.site else ""
            verdict = f"`{call.op}`{line} turned the NaN into an ordinary-looking answer."
            self._watcher.verdicts.convict(found, verdict)

    def after_read(self, args: Any, kwargs: Any, numbers: Any) -> None:
        if numbers.dtype.kind != "f" or not numbers.size:
            return
        largest = float(numbers.max())
        # Minus infinity is a masked score, and infinity in an array a distance or a bound.
        if largest < math.inf or (largest == math.inf and numbers.size > 1):
            return
        watcher = self._watcher
        self._noticed.append((weakref.ref(args[0]), watcher.model_calls, False))
        if self._was_tested() or tested_nearby(sys._getframe()):
            watcher.verdicts.drop_held()
            return
        self._suspect(args[0], sites.here())
        watcher.verdicts.listen_for(largest)

    def after_clean_gradients(self, update: Update) -> None:
        self._check_statistics(update)
        note = "The update's gradients were finite, so no weight was harmed."
        if found := self._check_loss(update, note, Weight.MILD):
            self._watcher.policy.on_bad_loss(update.ledger, update.step, found)

    def after_skip(self, update: Update) -> None:
        watcher, ledger = self._watcher, update.ledger
        if self._follows_ruin(update):
            return
        self._check_statistics(update)
        note = "The GradScaler skipped that update, and the program went on."
        found = self._check_loss(update, note, Weight.GRAVE)
        ledger.skipped_bad_losses = ledger.skipped_bad_losses + 1 if found else 0
        scaler = watcher.updates.scaler()
        collapsed = scaler is not None and private.loss_scale(scaler) < _COLLAPSED_SCALE
        if collapsed and not found:
            update.bad = [p for p in update.parameters if values.kinds_in(private.gradient(p))]
            found = self._hold(update.site, update, lambda i: i.gradients(), "", Weight.GRAVE)
        if found and (collapsed or ledger.skipped_bad_losses >= _SKIPS_IN_A_ROW):
            verdict = "The GradScaler keeps skipping updates, and no scale cures this."
            watcher.verdicts.escalate(found, f"{verdict} The program went on.")

    def diagnose_trial(self, update: Update) -> Diagnosis | None:
        """Now, since the point will be gone when its effect shows."""
        is_due = not self._follows_ruin(update) and self._is_due((update.site, "trial"))
        return self._inquire(update, lambda i: i.gradients()) if is_due else None

    def after_exception(
        self, error: BaseException, failure: Failure | None, aftermath: str
    ) -> None:
        entries = sites.traceback_entries(error.__traceback__)
        if not entries:
            return
        frames, is_about_values = (
            [e.tb_frame for e in entries],
            _OF_VALUES.search(message_of(error)),
        )
        if is_about_values and failure:
            given = [t for t in values.leaves(failure.args) if values.kinds_in(t)]
        elif is_about_values or (
            sites.is_users(frames[0]) and tested_nearby(frames[0], entries[0].tb_lineno)
        ):
            given = self._bad_and_noticed(only_tested=False)
        else:
            return
        self._publish(given, aftermath, frames)

    def before_failing_exit(self) -> None:
        """The program gives up, as in `if not math.isfinite(loss): sys.exit(1)`."""
        watcher = self._watcher
        if watcher.active and not watcher.verdicts.stopped and tested_nearby(sys._getframe()):
            with self._recorder.aside():
                given = self._bad_and_noticed(only_tested=False)
                self._publish(given, "The program tested the value and gave up.", None)

    def _publish(self, tensors: Sequence[Tensor], aftermath: str, frames: Any) -> None:
        slots = list(filter(None, map(self._recorder.tape.find, tensors)))
        if not slots or self._watcher.policy.follows_ruin(results=slots):
            return
        if found := self._inquire(None, lambda i: i.values(slots, is_grave=True), frames):
            self._watcher.verdicts.publish(found.finding, aftermath, found.birth)

    def _suspect(self, tensor: Tensor, site: sites.Site | None) -> str | None:
        watcher, tape = self._watcher, self._recorder.tape
        slot = tape.find(tensor)
        if (
            slot is None
            or (slot.pinned is not None and not slot.earlier)
            or watcher.policy.follows_ruin(results=[slot])
        ):
            return None
        if site in self._last and watcher.verdicts.knows(self._last[site]):
            watcher.verdicts.recurred(self._last[site])
            return self._last[site]
        lineage = set(tape.select([], [slot], follow_bad=True))
        if any(call.kernel.kind is Kind.GET_GRADIENT for call in lineage):
            return None  # A gradient norm, which overflows in any healthy run with a GradScaler.
        if any(s.is_accounted and not lineage.isdisjoint(s.calls) for s in tape.segments):
            return None
        is_updated = bool(len(watcher.updates.ledgers))
        weight = Weight.TENTATIVE if is_updated and _may_train(tensor, lineage) else Weight.GRAVE
        return self._hold(site, None, lambda i: i.values([slot]), _UNSEEN, weight)

    def _check_loss(self, update: Update, note: str, weight: Weight) -> str | None:
        loss = update.record["loss"]
        if loss is None or math.isfinite(loss) or not update.passes or self._follows_ruin(update):
            return None
        self._recorder.tape.now.is_accounted = True
        self._watcher.verdicts.drop_tentative()
        if self._was_tested():
            return None
        slots = [slot for call in update.passes for slot in call.args[0]]
        return self._hold((update.site, weight), update, lambda i: i.values(slots), note, weight)

    def _check_statistics(self, update: Update) -> None:
        watcher, pairs = self._watcher, self._watcher.updates.statistics.values()
        if (
            not pairs
            or values.norm(live for live, _ in pairs) < math.inf
            or self._follows_ruin(update)
        ):
            return
        spoiled = [
            live for live, kept in pairs if values.kinds_in(live) and not values.kinds_in(kept)
        ]
        writers = [
            call for call in self._recorder.tape.now.calls if "batch_norm" in call.kernel.name
        ]
        slots = [slot for call in writers for slot in call.outputs]
        found = spoiled and self._inquire(update, lambda i: i.values(slots, buffers=spoiled))
        if found and found.matters:
            aftermath = "No weight was harmed, and the program went on."
            watcher.verdicts.publish(found.finding, aftermath, found.birth)
            for name in found.finding.evidence.get("buffers", ()):
                watcher.verdicts.explain(("source", name))
            watcher.policy.mend_statistics(update, found.finding)

    def _hold(
        self, place: object, update: Update | None, inquire: Inquire, note: str, weight: Weight
    ) -> str | None:
        """Returns the id of the finding that now waits for a verdict."""
        verdicts, known = self._watcher.verdicts, self._last.get(place)
        if known and verdicts.knows(known):
            verdicts.recurred(known)
            return known
        found = self._inquire(update, inquire) if self._is_due(place) else None
        if found is None or not found.matters:
            return None
        self._last[place] = found.finding.id
        verdicts.hold(found.finding, note, found.birth, weight)
        return found.finding.id

    def _is_due(self, place: object) -> bool:
        self._attempts[place] += 1
        return is_sampled(self._attempts[place], _FREE_ATTEMPTS)

    def _inquire(
        self, update: Update | None, inquire: Inquire, frames: Any = None
    ) -> Diagnosis | None:
        from firstfault.frameworks.paddle.investigation import investigate

        return investigate(self._watcher, update, inquire, frames)

    def _follows_ruin(self, update: Update) -> bool:
        return update.ledger.ruined or self._watcher.policy.follows_ruin(update.passes)

    def _bad_and_noticed(self, *, only_tested: bool) -> list[Tensor]:
        """Results that the program tested or read since it last called a model."""
        now, tape = self._watcher.model_calls, self._recorder.tape
        alive = [
            ref() for ref, when, is_test in self._noticed if when == now and is_test >= only_tested
        ]
        # Masking the NaNs of a data set is no test of a result.
        made = [t for t in alive if t is not None and (s := tape.find(t)) and s.pinned is None]
        return [tensor for tensor in made if values.kinds_in(tensor)][-1:]

    def _was_tested(self) -> bool:
        return bool(self._bad_and_noticed(only_tested=True))


def _may_train(tensor: Tensor, lineage: set[Call]) -> bool:
    layers = [call.layer.layer for call in lineage if call.layer and call.grad]
    return not tensor.stop_gradient and all(layer.training for layer in layers[:1])


def _was_finite(watcher: Watcher, call: Call) -> bool:
    """Whether the operands of a call were, as a replay of them shows."""
    from firstfault.frameworks.paddle.replay import Replay, obstacle_to

    calls = watcher.recorder.tape.select([call])
    if obstacle_to(calls, may_run_user_code=False):
        return False
    replay = Replay(watcher.recorder, calls, {}).run()
    return not (replay.error or any(values.kinds_in(replay.made[slot]) for slot in call.inputs))
