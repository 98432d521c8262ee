"""What becomes of gradients between backward passes: cleared too soon, or never."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor

from firstfault.frameworks.torch.audit.check import (
    AuditContext,
    Check,
    Step,
    gradient_norms,
)
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.record.tape import Call, dependencies
from firstfault.observations.ineffective import DiscardedGradients
from firstfault.rules.ineffective.gradients import judge_discarded
from firstfault.training.audits import Norms
from firstfault.training.checks.gradients import IN_A_ROW, StaleSums
from firstfault.watched import sites


@dataclass(eq=False)
class _Pass:
    call: Call
    before: Norms
    writes: int
    reached: list[int] = field(default_factory=list)


class Accumulation(StaleSums, Check):
    """One reading of the gradients before and after each pass serves both rules."""

    rules = ("ineffective/accumulation", *StaleSums.rules)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._passes: list[_Pass] = []

    def on_clearing(self, frame: FrameType) -> None:
        self._cleared_at = sites.user_site(frame)

    def before_backward(self, call: Call) -> None:
        if call.function.name == "backward":
            norms = gradient_norms(self.program.optimizers.trained())
            self._passes.append(_Pass(call, norms, self.program.parameters.writes))
            self.before_pass(call.site, norms)

    def after_backward(self, call: Call) -> None:
        if self._passes and (latest := self._passes[-1]).call is call:
            norms = gradient_norms(self.program.optimizers.trained())
            latest.reached = [
                k for k, norm in norms.items() if norm and norm != latest.before.get(k)
            ]
            self.after_pass(latest.reached)

    def before_update(self, step: Step) -> None:
        if self._passes:
            self.audit.checked("ineffective/accumulation")
            self._check_discarded(step)
        super().before_update(step)

    def after_update(self, update: Update) -> None:
        self._passes = []
        super().after_update(update)

    def _may_have_been_set(self, step: Step, stale: list[Tensor]) -> bool:
        assigned = {id(c.inputs[0]()) for c in self.audit.recorder.tape.of_kind(Kind.SET_GRAD)}
        return self.audit.has_unseen_passes or not assigned.isdisjoint(map(id, stale))

    def _check_discarded(self, step: Step) -> None:
        lost = [*filter(None, (self._wasted(step, n) for n in range(len(self._passes))))]
        if self._streak(step.history, bool(lost)) == IN_A_ROW:
            backward, *later = lost[0]
            clearing = next((call.site for call in later if _clears(call)), None)
            seen = DiscardedGradients(
                step=step.update.step,
                updates=IN_A_ROW,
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
        reached, left = earlier.reached, later.before if later else step.norms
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
    return bool(keeps_graph) and not any(map(_is_loss, lineage))


def _is_loss(call: Call) -> bool:
    """A loss function, or a module with no parameters."""
    modules = modules_in(call.args[:1])
    return call.function.is_loss or not all(map(structure.has_parameters, modules))


def _reads_gradients(between: list[Call]) -> bool:
    """Whether the program had a use for a gradient, other than to clear it."""
    is_fetched = any(call.function.kind is Kind.GET_GRAD and call.outputs for call in between)
    uses = {call.function.name for call in gradient_users(between)}
    return is_fetched and not (uses and uses <= {"zero_", "detach_"})


def gradient_users(calls: list[Call]) -> Iterator[Call]:
    """The calls that compute with a `.grad`, or with an alias of one."""
    fetched: set[int] = set()
    for call in calls:
        kind = call.function.kind
        is_user = not fetched.isdisjoint(map(id, call.inputs))
        if kind is Kind.GET_GRAD or (is_user and kind is Kind.ALIAS):
            fetched.update(map(id, call.outputs))
        elif is_user:
            yield call
