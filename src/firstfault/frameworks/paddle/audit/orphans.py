"""Parameters that get gradients and belong to no optimizer."""

from __future__ import annotations

from paddle import Tensor

from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Step
from firstfault.frameworks.paddle.audit.gradients import gradient_norms
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.names import Names
from firstfault.observations.dialect import PADDLE
from firstfault.observations.ineffective import OrphanedParameters
from firstfault.rules.ineffective.parameters import judge_orphans, neglect_of
from firstfault.watched import sites

_FIRST, _LAST = 1, 5  # They must stay as they are between these updates of the first audit.


class Orphans(Check):
    rules = ("ineffective/no-optimizer",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._norms: dict[int, dict[int, float]] = {}  # By optimizer, and then by parameter.

    def before_update(self, step: Step) -> None:
        if step.update.step not in (_FIRST, _LAST) or private.has_peers():  # Shards are copies.
            return
        self.audit.checked(*self.rules)
        held = set(map(id, self.audit.held()))
        outside = [parameter for parameter in self.audit.used() if id(parameter) not in held]
        pushes = gradient_norms(outside)
        norms = {id(p): values.norm([p]) for p in outside if pushes.get(id(p))}
        before = self._norms.pop(step.history.created_as, {})
        if step.update.step == _FIRST:
            self._norms[step.history.created_as] = norms
        elif still := [p for p in outside if id(p) in norms and before.get(id(p)) == norms[id(p)]]:
            self._say(step, still)

    def _say(self, step: Step, orphans: list[Tensor]) -> None:
        names = Names()
        created = self.program.creations.get(orphans[0])
        own = set(map(id, step.parameters))
        holding = (r for r in names.roots() if any(p is orphans[0] for p in r.parameters()))
        root = next(holding, None)
        is_beside = root is not None and not own.isdisjoint(map(id, root.parameters()))
        holder = None
        if not (is_beside or names.variable(root) or self.program.last_write(orphans[0])):
            calls = (call.layer for call in self.audit.recorder.tape.now.calls if call.layer)
            outer = next((one.parent for one in calls if one.layer is root and one.parent), None)
            if outer and not own.isdisjoint(map(id, outer.layer.parameters())):
                holder = names.layer(outer.layer)
        neglect = neglect_of(
            optimizer_is_idle=not step.norms,
            optimizer_is_frozen=all(parameter.stop_gradient for parameter in step.parameters),
            in_its_model=is_beside,
            created_later=created is not None and created.serial >= step.history.created_as,
            unregistered=holder is not None,
        )
        seen = OrphanedParameters(
            step=step.update.step,
            updates=_LAST - _FIRST,
            names=names.labels(orphans),
            elements=sum(int(parameter.size) for parameter in orphans),
            neglect=neglect,
            holder=holder,
            event_at=sites.location_of(created.site) if created else None,
            created_at=step.created_at,
            dialect=PADDLE,
        )
        self.audit.say(judge_orphans(seen))
