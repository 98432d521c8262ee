"""Parameters that get gradients and belong to no optimizer."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor, nn

from firstfault.frameworks.torch import values
from firstfault.frameworks.torch.audit.check import Check, Step, find_names, labels
from firstfault.frameworks.torch.audit.flow import Flow, ancestors
from firstfault.frameworks.torch.encoding import Ref, modules_in
from firstfault.frameworks.torch.identity import IdentityMap
from firstfault.frameworks.torch.provenance import INITIALISER, Deed
from firstfault.observations.ineffective import Neglect, OrphanedParameters
from firstfault.rules.ineffective.parameters import judge_orphans
from firstfault.watch import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.audit.auditor import Auditor
    from firstfault.frameworks.torch.names import Names

_FEWEST_UPDATES = 2
_PATIENCE = 32  # Updates, in which the program might still move them itself.
_MOST_TRACKED = 4096
_BLANK = re.compile(r"zeros|ones|full|empty|rand")
_LARGEST_SETTING = 4  # Elements of a temperature or a loss's weights.


@dataclass(eq=False)
class _Pending:
    seen: OrphanedParameters
    refs: list[Ref]
    since: int


class Orphans(Check):
    rules = ("ineffective/no-optimizer",)

    def __init__(self, auditor: Auditor) -> None:
        super().__init__(auditor)
        self._first_seen: IdentityMap[int] = IdentityMap()
        self._judged: IdentityMap[bool] = IdentityMap()
        self._pending: list[_Pending] = []

    def before_update(self, step: Step) -> None:
        now = self.auditor.schedule.updates
        for pending in list(self._pending):
            if self._confirm(pending) and now - pending.since >= _PATIENCE:
                self._conclude(pending)
        if any(pending.seen.neglect is Neglect.LEFT_OUT for pending in self._pending):
            self.auditor.schedule.stay()  # The model may be gone by the end of the run.

    def on_flow(self, flow: Flow, step: Step | None) -> None:
        if step is None or step.optimizer is None or step.reached is None:
            return
        self.auditor.checked("ineffective/no-optimizer")
        now, optimised = (
            self.auditor.schedule.updates,
            set(map(id, self.auditor.trained_parameters())),
        )
        leaves = [
            leaf
            for key, leaf in step.reached.items()
            if key not in optimised
            and type(leaf) in values.PLAIN
            and leaf.grad is not None
            and not self._judged.get(leaf)
        ]
        for leaf in leaves[:_MOST_TRACKED]:
            if self._first_seen.get(leaf) is None:
                self._first_seen.put(leaf, now)
                self.auditor.movement.track(leaf)
        ages = [now - first for leaf in leaves if (first := self._first_seen.get(leaf)) is not None]
        if max(ages, default=0) < _FEWEST_UPDATES:
            if any(isinstance(leaf, nn.Parameter) for leaf in leaves):
                self.auditor.look_again()
            return
        for leaf in leaves:
            self._judged.put(leaf, True)
        still = [
            p
            for p, age in zip(leaves, ages, strict=False)
            if age and self.auditor.movement.is_still(p)
        ]
        if still and (seen := self._examine(flow, step, still)):
            pending = _Pending(seen[0], [weakref.ref(p) for p in seen[1]], now - max(ages))
            self._pending.append(pending)
            if seen[0].neglect not in (Neglect.LEFT_OUT, Neglect.UNKNOWN):
                self._conclude(pending)
            else:
                self._confirm(pending)
                self.auditor.schedule.stay()

    def finish(self) -> None:
        for pending in list(self._pending):
            self._conclude(pending)

    def forget_tensors(self) -> None:
        self._first_seen.clear()
        self._judged.clear()
        self._pending.clear()

    def _confirm(self, pending: _Pending) -> bool:
        """Drop the suspicion if they have moved, or have been given to an optimizer."""
        optimised = set(map(id, self.auditor.trained_parameters()))
        alive = [parameter for ref in pending.refs if (parameter := ref()) is not None]
        if not all(id(p) not in optimised and self.auditor.movement.is_still(p) for p in alive):
            self._pending.remove(pending)
            return False
        if alive:
            pending.seen = replace(
                pending.seen, updates=self.auditor.schedule.updates - pending.since
            )
        return True

    def _conclude(self, pending: _Pending) -> None:
        if self._confirm(pending):
            self._pending.remove(pending)
            self.auditor.say(judge_orphans(pending.seen))

    def _examine(
        self, flow: Flow, step: Step, orphans: list[Tensor]
    ) -> tuple[OrphanedParameters, list[Tensor]] | None:
        names, provenance = find_names(), self.watcher.parameters
        # A plain tensor that no module holds is an input whose gradient the program wants.
        orphans = [p for p in orphans if isinstance(p, nn.Parameter) or names.tensor(p)]
        if not orphans:
            return None
        order = {
            id(p): n
            for n, p in enumerate(p for m in names.modules for p in m.parameters(recurse=False))
        }
        orphans.sort(key=lambda orphan: order.get(id(orphan), -1))
        own = set(map(id, step.parameters))
        trained = [m for m in names.modules if any(id(p) in own for p in m.parameters())]
        beside = {id(p) for module in trained for p in module.parameters()}
        holders = _holders(flow, orphans, own)
        targets = _only_in_targets(flow, orphans)
        kinds: dict[Neglect, list[tuple[Tensor, Deed | None]]] = {}
        for orphan in orphans:
            named, unfreezing = names.tensor(orphan), provenance.unfreezing(orphan)
            birth = provenance.birth(named.module, named.attribute) if named else None
            event, is_untrained = birth, self._is_untrained(orphan, birth, names)
            if not any(step.norms.values()) and not any(
                id(p) in (step.reached or {}) for p in self.auditor.trained_parameters()
            ):
                neglect = Neglect.OTHER_MODEL
            elif id(orphan) in beside and birth and birth.time > step.ledger.created_as:
                neglect = Neglect.CREATED_LATER
            elif id(orphan) in beside and unfreezing and unfreezing.time > step.ledger.created_as:
                neglect, event = Neglect.UNFROZEN_LATER, unfreezing
            elif id(orphan) in holders and (
                is_untrained or (birth is None and not isinstance(orphan, nn.Parameter))
            ):
                neglect = Neglect.UNREGISTERED
            elif is_untrained and id(orphan) not in targets:
                neglect = Neglect.LEFT_OUT
            else:
                neglect = Neglect.UNKNOWN
            kinds.setdefault(neglect, []).append((orphan, event))
        neglect = min(kinds, key=lambda kind: kind.value)
        chosen, event = [orphan for orphan, _ in kinds[neglect]], kinds[neglect][0][1]
        holder = holders.get(id(chosen[0]))
        seen = OrphanedParameters(
            step=step.update.step,
            updates=0,
            names=labels(names, chosen),
            elements=sum(parameter.numel() for parameter in chosen),
            neglect=neglect,
            holder=None if holder is None else names.module(holder),
            event_at=sites.location_of(event.site) if event else None,
            created_at=step.created_at,
        )
        return seen, chosen

    def _is_untrained(self, parameter: Tensor, birth: Deed | None, names: Names) -> bool:
        """Whether it was seen to be created, and to get nothing since but its initial values."""
        provenance, named = self.watcher.parameters, names.tensor(parameter)
        if (
            birth is None
            or provenance.learnt.get(parameter)
            or not (named and named.module.training)
        ):
            return False
        written = provenance.writing(parameter)
        if written and written.op != "data":
            return bool(INITIALISER.fullmatch(written.op))
        return bool(written or _BLANK.match(birth.op) or parameter.numel() <= _LARGEST_SETTING)


def _holders(flow: Flow, orphans: list[Tensor], own: set[int]) -> dict[int, nn.Module]:
    """For each orphan, a model that is being trained, uses it, and does not list it."""
    wanted, found = set(map(id, orphans)), {}
    listed: dict[int, set[int]] = {}
    for node in flow.nodes:
        keys = {id(edge.ref()) for edge in node.inputs if edge.live and edge.node is None} & wanted
        for model in modules_in(node.call.args[:1]) if keys and node.call else ():
            members = listed.get(id(model)) or listed.setdefault(
                id(model), set(map(id, model.parameters()))
            )
            if members & own:
                found.update(dict.fromkeys(keys - members, model))
    return found


def _only_in_targets(flow: Flow, orphans: list[Tensor]) -> set[int]:
    """A teacher that was not put under `no_grad` costs time, and nothing else."""
    losses = [
        n for n in flow.nodes if (n.function.is_loss or n.name == "sub") and len(n.inputs) > 1
    ]
    losses = [
        n
        for n in losses
        if (n.inputs[0].live and n.inputs[1].live and n.module_ref is None) or n.function.is_loss
    ]
    first, second = (ancestors(n.inputs[side].node for n in losses) for side in (0, 1))
    return {id(e.ref()) for node in second - first for e in node.inputs if e.parameter} & set(
        map(id, orphans)
    )
