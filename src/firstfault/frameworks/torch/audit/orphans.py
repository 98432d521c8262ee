"""Parameters that get gradients and belong to no optimizer."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace

from torch import Tensor, nn

from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step
from firstfault.frameworks.torch.audit.movement import Movement
from firstfault.frameworks.torch.base import structure, values
from firstfault.frameworks.torch.base.encoding import Ref, modules_in
from firstfault.frameworks.torch.base.names import Names, find_names, labels
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.program.parameters import Touch
from firstfault.frameworks.torch.trace.graph import Node, Trace, ancestors
from firstfault.observations.ineffective import Neglect, OrphanedParameters
from firstfault.rules.ineffective.parameters import judge_orphans
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_FEWEST_UPDATES = 2
_PATIENCE = 32  # Updates, in which the program might still move them itself.
_MOST_TRACKED = 4096
_LARGEST_SETTING = 4  # Elements of a temperature or a loss's weights.


@dataclass(eq=False)
class _Pending:
    seen: OrphanedParameters
    refs: list[Ref]
    since: int


class Orphans(Check):
    rules = ("ineffective/no-optimizer",)

    def __init__(self, audit: AuditContext, movement: Movement) -> None:
        super().__init__(audit)
        self._movement = movement
        self._first_seen: IdentityMap[int] = IdentityMap()
        self._judged: IdentityMap[bool] = IdentityMap()
        self._pending: list[_Pending] = []

    def before_update(self, step: Step) -> None:
        now = self.audit.schedule.updates
        for pending in list(self._pending):
            if self._confirm(pending) and now - pending.since >= _PATIENCE:
                self._conclude(pending)
        if any(pending.seen.neglect is Neglect.LEFT_OUT for pending in self._pending):
            self.audit.schedule.stay()  # The model may be gone by the end of the run.

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        if step is None or step.optimizer is None or step.reached is None:
            return
        self.audit.checked("ineffective/no-optimizer")
        optimised = set(map(id, self.program.optimizers.trained()))
        outside = (leaf for key, leaf in step.reached.items() if key not in optimised)
        leaves = [p for p in outside if type(p) in values.PLAIN and p.grad is not None]
        leaves = [leaf for leaf in leaves if not self._judged.get(leaf)][:_MOST_TRACKED]
        ages = [self._age(leaf) for leaf in leaves]
        if max(ages, default=0) < _FEWEST_UPDATES:
            if any(isinstance(leaf, nn.Parameter) for leaf in leaves):
                self.audit.look_again()
            return
        known = [leaf for leaf, age in zip(leaves, ages, strict=True) if age]
        for leaf in known:
            self._judged.put(leaf, True)
        still = list(filter(self._movement.is_still, known))
        if still and (found := self._examine(trace, step, still)):
            seen, chosen = found
            since = self.audit.schedule.updates - max(ages)
            self._pending.append(pending := _Pending(seen, [*map(weakref.ref, chosen)], since))
            if seen.neglect not in (Neglect.LEFT_OUT, Neglect.UNKNOWN):
                self._conclude(pending)
            elif self._confirm(pending):
                self.audit.schedule.stay()

    def finish(self) -> None:
        for pending in list(self._pending):
            self._conclude(pending)

    def forget_tensors(self) -> None:
        self._first_seen.clear()
        self._judged.clear()
        self._pending.clear()

    def _confirm(self, pending: _Pending) -> bool:
        """Drop the suspicion if they have moved, or have been given to an optimizer."""
        optimised = set(map(id, self.program.optimizers.trained()))
        alive = [parameter for ref in pending.refs if (parameter := ref()) is not None]
        if not all(id(p) not in optimised and self._movement.is_still(p) for p in alive):
            self._pending.remove(pending)
            return False
        if alive:
            pending.seen = replace(
                pending.seen, updates=self.audit.schedule.updates - pending.since
            )
        return True

    def _conclude(self, pending: _Pending) -> None:
        if self._confirm(pending):
            self._pending.remove(pending)
            self.audit.say(judge_orphans(pending.seen))

    def _age(self, leaf: Tensor) -> int:
        now, first = self.audit.schedule.updates, self._first_seen.get(leaf)
        if first is None:
            first = self._first_seen.put(leaf, now)
            self._movement.track(leaf)
        return now - first

    def _examine(
        self, trace: Trace, step: Step, orphans: list[Tensor]
    ) -> tuple[OrphanedParameters, list[Tensor]] | None:
        names, provenance = find_names(), self.program.parameters
        # A plain tensor that no module holds is an input whose gradient the program wants.
        orphans = [p for p in orphans if isinstance(p, nn.Parameter) or names.tensor(p)]
        if not orphans:
            return None
        own, built = set(map(id, step.parameters)), step.history.created_as
        families = (set(map(id, structure.parameters_in(module))) for module in names.modules)
        beside = set[int]().union(*(family for family in families if family & own))
        holders, targets = _holders(trace, orphans, own), _only_in_targets(trace)
        trains_none = not any(
            id(p) in (step.reached or {}) for p in self.program.optimizers.trained()
        )
        kinds: dict[Neglect, list[tuple[Tensor, Touch | None]]] = {}
        for orphan in sorted(orphans, key=lambda parameter: names.label(parameter) or ""):
            named, unfreezing = names.tensor(orphan), provenance.unfreezing(orphan)
            event = first_op = provenance.creating(named.module, named.attribute) if named else None
            is_untrained = self._is_untrained(orphan, first_op, names)
            if trains_none and not any(step.norms.values()):
                neglect = Neglect.OTHER_PART if id(orphan) in beside else Neglect.OTHER_MODEL
                if not any(parameter.requires_grad for parameter in step.parameters):
                    neglect = Neglect.OWN_FROZEN
                elif id(orphan) in beside and first_op and first_op.time > built:
                    neglect = Neglect.CREATED_LATER
            elif id(orphan) in beside and first_op and first_op.time > built:
                neglect = Neglect.CREATED_LATER
            elif id(orphan) in beside and unfreezing and unfreezing.time > built:
                neglect, event = Neglect.UNFROZEN_LATER, unfreezing
            elif id(orphan) in holders and (is_untrained or not isinstance(orphan, nn.Parameter)):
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
            held=tuple(filter(None, map(names.label, step.parameters))) if trains_none else (),
            event_at=sites.location_of(event.site) if event else None,
            created_at=step.created_at,
        )
        return seen, chosen

    def _is_untrained(self, parameter: Tensor, first_op: Touch | None, names: Names) -> bool:
        """Whether it was seen to be created, and to get nothing since but its initial values."""
        provenance, named = self.program.parameters, names.tensor(parameter)
        if (
            first_op is None
            or provenance.learnt.get(parameter)
            or not (named and getattr(named.module, "training", True))
        ):
            return False
        written = provenance.writing(parameter)
        if written and written.op != "data":
            return written.op in Ops.INITIALISER
        return bool(written or first_op.op in Ops.BLANK or parameter.numel() <= _LARGEST_SETTING)


def _holders(trace: Trace, orphans: list[Tensor], own: set[int]) -> dict[int, nn.Module]:
    """For each orphan, a model that is being trained, uses it, and does not list it."""
    wanted, found = set(map(id, orphans)), {}
    listed: dict[int, set[int]] = {}
    for node in trace.nodes:
        keys = {id(edge.ref()) for edge in node.inputs if edge.live and edge.node is None} & wanted
        for model in modules_in(node.call.args[:1]) if keys and node.call else ():
            members = listed.get(id(model)) or listed.setdefault(
                id(model), set(map(id, structure.parameters_in(model)))
            )
            if members & own:
                found.update(dict.fromkeys(keys - members, model))
    return found


def _only_in_targets(trace: Trace) -> set[int]:
    """A teacher that was not put under `no_grad` costs time, and nothing else."""

    def compares(node: Node) -> bool:
        is_difference = node.name == "sub" and node.module_ref is None
        return node.function.is_loss or (is_difference and all(e.live for e in node.inputs))

    losses = [node for node in trace.nodes if len(node.inputs) > 1 and compares(node)]
    first, second = (ancestors(node.inputs[side].node for node in losses) for side in (0, 1))
    return {id(edge.ref()) for node in second - first for edge in node.inputs if edge.parameter}
