"""Parameters that get gradients and belong to no optimizer."""

from __future__ import annotations

from contextlib import ExitStack

from paddle import Tensor

from firstfault.frameworks.paddle.audit.check import AuditContext, Check
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.observations.dialect import PADDLE
from firstfault.observations.ineffective import Neglect, OrphanedParameters
from firstfault.rules.ineffective.parameters import judge_orphans
from firstfault.watched import sites

_FIRST, _LAST = 1, 5  # The updates of each optimizer between which they must stay as they are.


class Orphans(Check):
    rules = ("ineffective/no-optimizer",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._norms: dict[int, dict[int, float]] = {}  # By optimizer, and then by parameter.

    def before_update(self, update: Update, listening: ExitStack) -> None:
        if update.step not in (_FIRST, _LAST) or private.has_peers():  # Sharding hands out copies.
            return
        self.audit.checked(*self.rules)
        key = update.history.created_as
        held = {id(p) for o, _ in self.program.optimizers.items() for p in private.parameters(o)}
        used = [s.pinned for s in self.audit.recorder.tape.now.slots.values() if s.is_parameter]
        orphans = [p for p in used if id(p) not in held and _has_gradient(p)]
        norms = {id(p): values.norm([p]) for p in orphans}
        if update.step == _FIRST:
            self._norms[key] = norms
            return
        before = self._norms.pop(key, {})
        if still := [p for p in orphans if before.get(id(p)) == norms[id(p)]]:
            self._say(update, still)

    def _say(self, update: Update, orphans: list[Tensor]) -> None:
        names, history = Names(), update.history
        created = self.program.creations.get(orphans[0])
        own = set(map(id, private.parameters(update.optimizer)))
        root = next(
            (r for r in names.roots() if any(p is orphans[0] for p in r.parameters())), None
        )
        neglect, holder = Neglect.UNKNOWN, None
        is_beside = root is not None and not own.isdisjoint(map(id, root.parameters()))
        if all(parameter.stop_gradient for parameter in private.parameters(update.optimizer)):
            neglect = Neglect.OWN_FROZEN
        elif not update.parameters:
            neglect = Neglect.OTHER_PART if is_beside else Neglect.OTHER_MODEL
        elif is_beside:
            is_later = created is not None and created[1] >= history.created_as
            neglect = Neglect.CREATED_LATER if is_later else neglect
        elif names.variable(root) is None and self.program.last_write(orphans[0]) is None:
            calls = (call.layer for call in self.audit.recorder.tape.now.calls if call.layer)
            outer = next((one.parent for one in calls if one.layer is root and one.parent), None)
            if outer and not own.isdisjoint(map(id, outer.layer.parameters())):
                neglect, holder = Neglect.UNREGISTERED, names.layer(outer.layer)
        seen = OrphanedParameters(
            step=update.step,
            updates=_LAST - _FIRST,
            names=names.labels(orphans),
            elements=sum(int(parameter.size) for parameter in orphans),
            neglect=neglect,
            holder=holder,
            event_at=sites.location_of(created.site) if created else None,
            created_at=sites.location_of(history.created_at),
            dialect=PADDLE,
        )
        self.audit.say(judge_orphans(seen))


def _has_gradient(parameter: Tensor) -> bool:
    gradient = private.gradient(parameter)
    return not parameter.stop_gradient and gradient is not None and values.norm([gradient]) > 0
