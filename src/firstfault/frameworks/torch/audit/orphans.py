"""Parameters that get gradients and belong to no optimizer."""

from __future__ import annotations

import weakref
from collections import defaultdict
from dataclasses import dataclass, replace

from torch import Tensor, nn

from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step, alive
from firstfault.frameworks.torch.audit.movement import Movement
from firstfault.frameworks.torch.base import structure, values
from firstfault.frameworks.torch.base.encoding import Ref, modules_in
from firstfault.frameworks.torch.base.names import Named, find_names, labels
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.program.parameters import Touch
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.trace.graph import Node, Trace, ancestors
from firstfault.observations.ineffective import Neglect, OrphanedParameters
from firstfault.rules.ineffective.parameters import judge_orphans, neglect_of
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_FEWEST_UPDATES = 2  # After one, a second optimizer may be yet to take its turn.
_PATIENCE = 32  # Updates, in which the program might still move them itself.
_MOST_TRACKED = 4096  # A cap on memory: 4 MiB of samples.
_LARGEST_SETTING = 4  # Elements of a temperature or a loss's weights.


@dataclass(eq=False)
class _PendingOrphans:
    seen: OrphanedParameters
    refs: list[Ref]
    since: int
    updates: int = 0  # That they were seen to stay as they are.


class Orphans(Check):
    rules = ("ineffective/no-optimizer",)

    def __init__(self, audit: AuditContext, movement: Movement) -> None:
        super().__init__(audit)
        self._movement = movement
        self._first_seen: IdentityMap[int] = IdentityMap()
        self._judged: IdentityMap[bool] = IdentityMap()
        self._pending: list[_PendingOrphans] = []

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
        if still:
            self._examine(trace, step, still, self.audit.schedule.updates - max(ages))

    def finish(self) -> None:
        for pending in list(self._pending):
            self._conclude(pending)

    def forget_tensors(self) -> None:
        self._first_seen.clear()
        self._judged.clear()
        self._pending.clear()

    def _confirm(self, pending: _PendingOrphans) -> bool:
        """Drop them if they have moved, or have been given to an optimizer."""
        optimised = set(map(id, self.program.optimizers.trained()))
        living = alive(pending.refs)
        if not all(id(p) not in optimised and self._movement.is_still(p) for p in living):
            self._pending.remove(pending)
            return False
        if living:
            pending.updates = self.audit.schedule.updates - pending.since
        return True

    def _conclude(self, pending: _PendingOrphans) -> None:
        if self._confirm(pending):
            self._pending.remove(pending)
            self.audit.say(judge_orphans(replace(pending.seen, updates=pending.updates)))

    def _age(self, leaf: Tensor) -> int:
        now, first = self.audit.schedule.updates, self._first_seen.get(leaf)
        if first is None:
            first = self._first_seen.put(leaf, now)
            self._movement.track(leaf)
        return now - first

    def _examine(self, trace: Trace, step: Step, orphans: list[Tensor], since: int) -> None:
        names, records = find_names(), self.program.parameters
        # A plain tensor that no module holds is an input whose gradient the program wants.
        orphans = [p for p in orphans if isinstance(p, nn.Parameter) or names.tensor(p)]
        if not orphans:
            return
        own, built = set(map(id, step.parameters)), step.history.created_as
        families = (set(map(id, structure.parameters_in(module))) for module in names.modules)
        beside = set[int]().union(*(family for family in families if family & own))
        holders, targets = _holders(trace, orphans, own), _only_in_targets(trace)
        trains_none = set(step.reached or ()).isdisjoint(map(id, self.program.optimizers.trained()))
        kinds: dict[Neglect, list[tuple[Tensor, Touch | None]]] = {}
        for orphan in sorted(orphans, key=lambda parameter: names.label(parameter) or ""):
            named, unfreezing = names.tensor(orphan), records.unfreezing(orphan)
            creation = records.creating(named.module, named.attribute) if named else None
            is_untrained = self._is_untrained(orphan, creation, named)
            is_plain = not isinstance(orphan, nn.Parameter)
            neglect = neglect_of(
                optimizer_is_idle=trains_none and not any(step.norms.values()),
                optimizer_is_frozen=not any(p.requires_grad for p in step.parameters),
                in_its_model=id(orphan) in beside,
                created_later=bool(creation and creation.time > built),
                unfrozen_later=bool(unfreezing and unfreezing.time > built),
                unregistered=id(orphan) in holders and (is_untrained or is_plain),
                untrained=is_untrained and id(orphan) not in targets,
            )
            event = unfreezing if neglect is Neglect.UNFROZEN_LATER else creation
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
        self._pending.append(pending := _PendingOrphans(seen, [*map(weakref.ref, chosen)], since))
        if neglect not in (Neglect.LEFT_OUT, Neglect.UNKNOWN):
            self._conclude(pending)
        elif self._confirm(pending):
            self.audit.schedule.stay()

    def _is_untrained(self, parameter: Tensor, creation: Touch | None, named: Named | None) -> bool:
        """Whether it was seen to be created, and to get nothing since but its initial values."""
        records = self.program.parameters
        is_training = named and getattr(named.module, "training", True)
        if creation is None or records.learnt.get(parameter) or not is_training:
            return False
        written = records.writing(parameter)
        if written and written.op != "data":
            return records.was_initialised(parameter)
        return bool(written or creation.op in Ops.BLANK or parameter.numel() <= _LARGEST_SETTING)


def _holders(trace: Trace, orphans: list[Tensor], own: set[int]) -> dict[int, nn.Module]:
    """For each orphan, a model that is being trained, uses it, and does not list it."""
    used: dict[Call, set[int]] = defaultdict(set)
    for node in trace.nodes:
        if node.call:
            used[node.call].update(id(e.ref()) for e in node.inputs if e.live and e.node is None)
    wanted, found = set(map(id, orphans)), {}
    for call, keys in used.items():
        for model in modules_in(call.args[:1]) if keys & wanted else ():
            members = set(map(id, structure.parameters_in(model)))
            if members & own:
                found.update(dict.fromkeys((keys & wanted) - members, model))
    return found


def _only_in_targets(trace: Trace) -> set[int]:
    """A teacher that was not put under `no_grad` costs time, and nothing else."""

    def compares(node: Node) -> bool:
        is_difference = node.name == "sub" and node.module_ref is None
        return node.function.is_loss or (is_difference and all(e.live for e in node.inputs))

    losses = [node for node in trace.nodes if len(node.inputs) > 1 and compares(node)]
    first, second = (ancestors(node.inputs[side].node for node in losses) for side in (0, 1))
    return {id(edge.ref()) for node in second - first for edge in node.inputs if edge.parameter}
