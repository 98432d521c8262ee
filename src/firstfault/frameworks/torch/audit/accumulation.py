"""What becomes of gradients between backward passes: cleared too soon, or never."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from torch import Tensor

from firstfault.frameworks.torch.audit.check import (
    AuditContext,
    Check,
    Step,
    Streaks,
    gradient_norms,
)
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.names import find_names, labels
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory, Update
from firstfault.frameworks.torch.record.tape import Call, dependencies
from firstfault.observations.ineffective import DiscardedGradients
from firstfault.observations.misuse import StaleGradients
from firstfault.rules.ineffective.gradients import judge_discarded
from firstfault.rules.misuse import judge_stale
from firstfault.watched import sites

_IN_A_ROW = 3

Norms = dict[int, float]


@dataclass(eq=False)
class _Pass:
    call: Call
    before: Norms
    writes: int
    after: Norms = field(default_factory=dict)

    def reached(self) -> list[int]:
        return [key for key, norm in self.after.items() if norm and norm != self.before.get(key)]


@dataclass
class _Leftovers:
    """Gradients that an update used, and that have not been seen cleared since."""

    used: Norms
    is_first_look: bool = True
    grown: set[int] = field(default_factory=set)
    history: tuple[float, ...] = ()


class Accumulation(Check):
    rules = ("ineffective/accumulation", "misuse/stale-gradients")

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._passes: list[_Pass] = []
        self._leftovers: dict[OptimizerHistory, _Leftovers] = {}
        self._streaks = Streaks()

    def before_backward(self, call: Call) -> None:
        if call.function.name != "backward":
            return
        norms = gradient_norms(self.program.optimizers.trained())
        self._passes.append(_Pass(call, norms, self.program.parameters.writes))
        for left in self._leftovers.values():
            left.used = {
                key: used
                for key, used in left.used.items()
                if (norms.get(key) == used if left.is_first_look else norms.get(key))
            }
            left.is_first_look = False

    def after_backward(self, call: Call) -> None:
        if self._passes and self._passes[-1].call is call:
            latest = self._passes[-1]
            latest.after = gradient_norms(self.program.optimizers.trained())
            for left in self._leftovers.values():
                left.grown.update(latest.reached())

    def before_update(self, step: Step) -> None:
        if self._passes:
            self.audit.checked("ineffective/accumulation")
            self._check_discarded(step)
        left = self._leftovers.get(step.history)
        history = self._check_stale(step, left) if left else ()
        used = {key: norm for key, norm in step.norms.items() if norm}
        self._leftovers[step.history] = _Leftovers(used, history=history)

    def after_update(self, update: Update) -> None:
        self._passes = []
        if update.evaluation or update.skipped:
            self._leftovers.pop(update.history, None)

    def on_rest(self) -> None:
        self._leftovers.clear()
        self._streaks.clear()

    def _check_stale(self, step: Step, left: _Leftovers) -> tuple[float, ...]:
        self.audit.checked("misuse/stale-gradients")
        stale = [
            p
            for p in step.parameters
            if id(p) in left.used and id(p) in left.grown and step.norms.get(id(p))
        ]
        was_cleared_unseen = self.audit.has_unseen_passes
        if (
            not stale
            or was_cleared_unseen
            or any(
                self._sets(call, stale) for call in self.audit.recorder.tape.of_kind(Kind.SET_GRAD)
            )
        ):
            return ()
        history = (*left.history, math.hypot(*(step.norms[id(p)] for p in stale)))
        if len(history) == _IN_A_ROW:
            clearing = self.audit.last_clearing
            seen = StaleGradients(
                step=step.update.step,
                names=labels(find_names(), stale),
                parameters=len(step.norms),
                norms=history,
                backward_at=sites.location_of(self._passes[-1].call.site) if self._passes else None,
                update_at=step.location,
                cleared_at=sites.location_of(clearing),
            )
            self.audit.say(judge_stale(seen))
        return history

    @staticmethod
    def _sets(call: Call, parameters: list[Tensor]) -> bool:
        return any(call.inputs[0]() is parameter for parameter in parameters)

    def _check_discarded(self, step: Step) -> None:
        stretches = ((n, self._wasted(step, n)) for n in range(len(self._passes)))
        lost = {number: between for number, between in stretches if between}
        if self._streaks.count(step.history, bool(lost)) == _IN_A_ROW:
            backward, *later = lost[min(lost)]
            clearing = next((call.site for call in later if _clears(call)), None)
            seen = DiscardedGradients(
                step=step.update.step,
                updates=_IN_A_ROW,
                discarded=len(lost),
                passes=len(self._passes),
                cleared_at=sites.location_of(clearing),
                backward_at=sites.location_of(backward.site),
                update_at=step.location,
            )
            self.audit.say(judge_discarded(seen))

    def _wasted(self, step: Step, number: int) -> list[Call] | None:
        """If all that this pass computed was cleared unused, the calls from it to the next."""
        own = set(map(id, step.parameters))
        earlier, later = self._passes[number], next(iter(self._passes[number + 1 :]), None)
        reached, left = earlier.reached(), later.before if later else step.norms
        if later is None and (self.audit.has_unseen_passes or not own.issuperset(reached)):
            return None
        if own.isdisjoint(reached) or any(map(left.get, reached)):
            return None
        if earlier.call not in (calls := self.audit.recorder.tape.calls):
            return None
        end = calls.index(later.call) if later and later.call in calls else None
        between = calls[calls.index(earlier.call) : end]
        was_applied = self.program.parameters.writes != earlier.writes
        # An optimizer that is given a closure may have used the gradient before calling it.
        was_offered = step.update.has_closure and number == len(self._passes) - 2 == 0
        is_used = was_applied or was_offered or _reads_gradients(between)
        return None if is_used or _is_for_hooks(earlier.call, calls) else between


def _clears(call: Call) -> bool:
    return call.function.name in ("zero_grad", "zero_") or call.function.kind is Kind.SET_GRAD


def _is_for_hooks(backward: Call, calls: list[Call]) -> bool:
    """A pass from a score, with the graph kept for the loss, as saliency maps are made."""
    keeps_graph = (backward.kwargs or {}).get("retain_graph")
    lineage = dependencies(calls, [backward], [])
    return bool(keeps_graph) and not any(
        call.function.is_loss or _is_criterion(call) for call in lineage
    )


def _is_criterion(call: Call) -> bool:
    return any(not structure.has_parameters(module) for module in modules_in(call.args[:1]))


def _reads_gradients(between: list[Call]) -> bool:
    """Whether the program had a use for a gradient, other than to clear it."""
    fetched = {
        id(ref) for call in between if call.function.kind is Kind.GET_GRAD for ref in call.outputs
    }
    for call in between:
        if call.function.kind is Kind.ALIAS and id(call.inputs[0]) in fetched:
            fetched.update(map(id, call.outputs))
    users = [
        c
        for c in between
        if any(id(ref) in fetched for ref in c.inputs) and c.function.kind is not Kind.ALIAS
    ]
    return bool(fetched) and not (
        users and all(c.function.name in ("zero_", "detach_") for c in users)
    )
