"""Parameters that an optimizer holds and that no gradient reaches, and where it is lost."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from firstfault.findings import Severity
from firstfault.frameworks.torch.audit import cuts
from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step
from firstfault.frameworks.torch.audit.movement import Movement
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.base.names import find_names, labels
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory
from firstfault.frameworks.torch.trace.graph import Node, Trace, ancestors
from firstfault.observations.ineffective import Break, Cut, MissingGradients
from firstfault.rules.ineffective.gradients import is_plain_to_see, judge_missing
from firstfault.watched import sites

_FEWEST_UPDATES = 3
_FEWEST_FOR_A_NOTE = 8
_PATIENCE = 1024  # Updates, for what may be the first phase of a plan.
_MOST_OPTIMIZERS = 64


@dataclass
class _Record:
    updates: int = 0
    had_gradient: set[int] = field(default_factory=set)
    suspects: set[int] = field(default_factory=set)
    pending: MissingGradients | None = None


class GradientPaths(Check):
    rules = ("ineffective/no-gradient", "ineffective/loss")

    def __init__(self, audit: AuditContext, movement: Movement) -> None:
        super().__init__(audit)
        self._movement = movement
        self._records: dict[OptimizerHistory, _Record] = {}
        self._said: set[OptimizerHistory] = set()

    def before_update(self, step: Step) -> None:
        if step.optimizer is None or step.history in self._said:
            return
        if step.history not in self._records and len(self._records) >= _MOST_OPTIMIZERS:
            del self._records[next(iter(self._records))]
        record = self._records.setdefault(step.history, _Record())
        record.updates += 1
        record.had_gradient.update(key for key, norm in step.norms.items() if norm)
        suspects = [p for p in step.parameters if id(p) in record.suspects]
        if record.pending and not all(self._is_missing(record, p) for p in suspects):
            record.pending, record.suspects = None, set()
        if record.pending and step.update.step >= _PATIENCE:
            self._say(step.history, replace(record.pending, updates=record.updates))
        elif record.pending and judge_missing(record.pending).severity is not Severity.NOTE:
            self.audit.schedule.stay()  # A warning needs every update to have been seen.

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        record = self._records.get(step.history) if step else None
        if step is None or record is None or step.history in self._said:
            return
        if not all(type(p) in values.PLAIN and p.numel() for p in step.parameters):
            return  # A shard's gradient may be on another rank.
        self.audit.checked("ineffective/no-gradient")
        self.audit.checked("ineffective/loss")
        if record.updates < _FEWEST_UPDATES or record.pending:
            return
        trainable = [p for p in step.parameters if p.requires_grad]
        missing = [p for p in trainable if self._is_missing(record, p)]
        seen = self._examine(trace, step, trainable, missing) if missing or not trainable else None
        if seen and is_plain_to_see(seen[0]):
            self._say(step.history, replace(seen[0], updates=record.updates))
        elif seen:
            record.pending, record.suspects = seen[0], set(map(id, seen[1]))
            self.audit.schedule.stay()

    def finish(self) -> None:
        optimizers = {history: optimizer for optimizer, history in self.program.optimizers.items()}
        for history, record in self._records.items():
            optimizer = optimizers.get(history)
            # An optimizer's state shows a gradient that came between two audits.
            got_one = optimizer and any(
                id(p) in record.suspects and s for p, s in optimizer.state.items()
            )
            is_zero = record.pending and record.pending.all_zero
            if record.pending and record.updates >= _FEWEST_FOR_A_NOTE and (is_zero or not got_one):
                seen = replace(
                    record.pending, updates=record.updates, loss_is_zero=history.is_empty
                )
                self.audit.say(judge_missing(seen))

    def _say(self, history: OptimizerHistory, seen: MissingGradients) -> None:
        self._said.add(history)
        self._records.pop(history, None)
        self.audit.say(judge_missing(replace(seen, loss_is_zero=history.is_empty)))

    def _is_missing(self, record: _Record, parameter: Tensor) -> bool:
        """One that the program moves itself, such as an average, needs no gradient."""
        if id(parameter) in record.had_gradient:
            return False
        return parameter.grad is not None or self._movement.is_still(parameter)

    def _examine(
        self, trace: Trace, step: Step, trainable: list[Tensor], missing: list[Tensor]
    ) -> tuple[MissingGradients, list[Tensor]] | None:
        reached, is_all = step.reached or {}, len(missing) == len(trainable)
        if is_all and any(id(p) in reached for p in missing) and not step.norms:
            return None  # It arrived, and was cleared.
        others = [leaf for leaf in reached.values() if isinstance(leaf, nn.Parameter)]
        optimised = set(map(id, self.program.optimizers.trained()))
        node, lost = _strongest_cut(trace, missing, reached)
        cause = cuts.describe(node) if node else None
        if node is None and (dropped := _dropped_result(trace, missing)):
            node, lost = dropped
            cause = Break(cut=Cut.RESULT_DROPPED, maker=node.maker())
        if node is None and is_all and any(id(leaf) not in optimised for leaf in others):
            return None  # Another model is being trained, and `Orphans` says so.
        has_loss = any(n.live and not n.shape for n in trace.nodes)
        if not step.passes and not (is_all and has_loss and not self.run.backward_passes):
            return None
        if step.passes and (step.reached is None or (not trainable and others)):
            return None
        if node is None and not math.isfinite(step.update.summary.loss or 0):
            return None  # The loss is the fault, and the nonfinite rules say why.
        lost = lost or missing
        names, module = find_names(), node.module if node else None
        if not (node or is_all or any(map(names.label, lost))):
            return None  # No model holds them any more.
        seen = MissingGradients(
            step=step.update.step,
            updates=0,
            missing=labels(names, lost),
            trainable=len(trainable),
            cause=cause
            and replace(cause, module=names.module(module) if module is not None else None),
            called_backward=bool(step.passes),
            loss_is_cut=bool(step.passes) and is_all and not others,
            singled_out=_is_singled_out(trace, step, lost),
            all_zero=all(id(p) in reached for p in lost),
            backward_at=sites.location_of(step.passes[-1].site) if step.passes else None,
            update_at=step.location,
            created_at=step.created_at,
        )
        return seen, lost


def _strongest_cut(
    trace: Trace, missing: list[Tensor], reached: dict[int, Tensor]
) -> tuple[Node | None, list[Tensor]]:
    """Of the operations that the loss depends on, the one that stops most of these gradients."""
    wanted = {id(parameter): parameter for parameter in missing}
    feeding = ancestors(trace.backwards)
    carried: dict[Node, frozenset[int]] = {}
    stopped: dict[object, tuple[Node, set[int]]] = {}
    for node in trace.nodes:
        if node not in feeding or node in trace.backwards[-1:]:
            continue
        own = frozenset(id(edge.ref()) for edge in node.inputs if edge.parameter) & wanted.keys()
        upstream = (carried.get(edge.node) for edge in node.inputs if edge.live and edge.node)
        keys = frozenset(own).union(*filter(None, upstream))
        cut = cuts.cut_at(node) if keys else None
        if cut is None:
            carried[node] = keys
        else:
            keys = frozenset(key for key in keys if (key in reached) == (cut is Cut.FLAT))
            place = node.within or (cut if cut is Cut.NO_GRAD else node.site)
            stopped.setdefault(place, (node, set()))[1].update(keys)
    # Sampling and argmax are ordinary uses of an output, beside the one that should train it.
    best = max(
        stopped.values(),
        key=lambda pair: (len(pair[1]), cuts.cut_at(pair[0]) is not Cut.DISCRETE, pair[0].number),
        default=None,
    )
    if best is None or not best[1]:
        return None, []
    return best[0], [parameter for key, parameter in wanted.items() if key in best[1]]


def _dropped_result(trace: Trace, missing: list[Tensor]) -> tuple[Node, list[Tensor]] | None:
    """A layer that a model calls, and whose result it neither uses nor returns."""
    wanted = {id(parameter): parameter for parameter in missing}
    uses = Counter(id(e.ref()) for node in trace.nodes for e in node.inputs if e.parameter)
    for node in trace.nodes:
        keys = [id(edge.ref()) for edge in node.inputs if edge.parameter]
        is_dropped = node.live and not node.users and not node.returned and node.module is not None
        is_users = node.site and node.call and node.site is not node.call.site
        if (
            is_dropped
            and is_users
            and node.function.kind is Kind.PURE
            and any(k in wanted and uses[k] == len(trace.backwards) for k in keys)
        ):
            return node, [wanted[key] for key in keys if key in wanted]
    return None


def _is_singled_out(trace: Trace, step: Step, lost: list[Tensor]) -> bool:
    """Whether the program has gone out of its way to train these."""
    keys = set(map(id, lost))
    groups = [set(map(id, group["params"])) for group in step.optimizer.param_groups]
    if any(group and group <= keys for group in groups):
        return True
    users = [n for n in trace.nodes if any(e.parameter and id(e.ref()) in keys for e in n.inputs)]
    stretch = trace.nodes[users[0].number : users[-1].number + 1] if users else []
    return any(edge.parameter and not edge.live for node in stretch for edge in node.inputs)
