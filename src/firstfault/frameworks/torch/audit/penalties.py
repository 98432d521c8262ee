"""Weight decay, and terms of the loss, that reach no parameter."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterator
from dataclasses import replace

from firstfault.findings import Location
from firstfault.frameworks.torch.audit import cuts, iterators
from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step, Streaks
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.trace.graph import Edge, Node, Trace, ancestors
from firstfault.observations.ineffective import Break, Cut, DeadTerm, UnusedDecay
from firstfault.rules.ineffective.penalties import judge_decay, judge_term
from firstfault.watched import bytecode, sites

_IN_A_ROW = 2
_MOST_TERMS = 512
_MODIFIERS = ("scale", "mult", "multiplier", "factor", "ratio", "end", "schedule", "init", "base")


class Decay(Check):
    rules = ("ineffective/decay",)

    def before_update(self, step: Step) -> None:
        if step.update.step or step.optimizer is None:
            return
        groups = step.optimizer.param_groups
        self.audit.checked("ineffective/decay")
        decayed = [
            g for g in groups if g.get("weight_decay") and any(p.requires_grad for p in g["params"])
        ]
        # Where only biases and norms train, no parameter is meant to decay.
        lacks_decay = not decayed and any(p.requires_grad and p.dim() > 1 for p in step.parameters)
        is_stock = type(step.optimizer).__module__.startswith("torch.optim.")
        is_uniform = len({float(group.get("weight_decay") or 0) for group in groups}) == 1
        for number, group in enumerate(groups):
            applied = float(group.get("weight_decay") or 0)
            asked = [("weight_decay", applied)] if applied and lacks_decay else []
            if is_stock and is_uniform and group["params"]:
                strays = ((k, v) for k, v in group.items() if k not in step.optimizer.defaults)
                asked += [
                    (k, v)
                    for k, v in strays
                    if _means_decay(k) and type(v) is float and v != applied
                ]
            for key, value in asked[:1]:
                seen = UnusedDecay(
                    optimizer=type(step.optimizer).__name__,
                    value=value,
                    group=number,
                    key=key,
                    applied=applied,
                    parameters=len(step.parameters),
                    created_at=step.created_at,
                )
                self.audit.say(judge_decay(seen))


def _means_decay(key: object) -> bool:
    if (
        not isinstance(key, str)
        or any(word in key.lower().split("_") for word in _MODIFIERS)
        or key.startswith("initial")
    ):
        return False
    return difflib.SequenceMatcher(None, key.lower(), "weight_decay").ratio() >= 0.8


class Penalties(Check):
    rules = ("ineffective/penalty",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._streaks = Streaks()
        self._numbers: dict[object, float] = {}
        self._over_iterator: dict[int, DeadTerm] = {}
        self._claimed: set[int] = set()
        self._searched: set[object] = set()

    def claim(self, iterator: int) -> Location | None:
        """Clipping over the same iterator has the same cause, so one finding tells of both."""
        if iterator:
            self._claimed.add(iterator)
        term = self._over_iterator.get(iterator)
        return term.iterated_at if term else None

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        if step is None or not trace.backwards:
            return
        self.audit.checked("ineffective/penalty")
        for iterator, empty in self._over_iterator.items():
            if iterator not in self._claimed:
                self.audit.say(judge_term(empty))
        found: dict[object, DeadTerm] = {}
        for backward in trace.backwards:
            if backward.name == "backward" and backward.inputs and backward.inputs[0].live:
                sums = list(_sums(backward.inputs[0]))
                for node in sums:
                    blank = DeadTerm(
                        step=step.update.step, added_at=node.location, backward_at=backward.location
                    )
                    if term := self._dead_term(trace, node, sums, blank):
                        found[node.site] = term
                found.update(_left_out(trace, backward, step))
        for site, term in found.items():
            streak = self._streaks.count(site)
            if streak == _IN_A_ROW and any(step.norms.values()):
                self.audit.say(judge_term(term))
            elif streak == 1:
                self.audit.look_again()

    def _dead_term(
        self, trace: Trace, node: Node, sums: list[Node], blank: DeadTerm
    ) -> DeadTerm | None:
        if node.constant == 0:
            self._look_for_iterator(node, blank)
        elif node.constant is not None:
            return self._python_number(trace, node, blank)
        for edge in node.inputs:
            if edge.live or edge.node is None or not edge.node.from_model:
                continue
            live = {term.node for other in sums for term in other.inputs if term.live} | set(sums)
            stops = list(_cuts_behind(edge))
            # `x - x.detach()` and its kin change the value and keep the gradient, on purpose.
            if live & ancestors(source.node for stop in stops for source in stop.inputs):
                continue
            for stop in stops:
                of_weights = _is_of_weights(stop)
                if of_weights or _is_accident(stop):
                    return replace(blank, cause=cuts.describe(stop), of_weights=of_weights)
        return None

    def _python_number(self, trace: Trace, node: Node, blank: DeadTerm) -> DeadTerm | None:
        """A number that keeps a fixed ratio to values which were read from the model."""
        reads = [
            n for n in trace.nodes[: node.number] if n.function.kind is Kind.READ and n.constant
        ]
        by_line: dict[object, list[Node]] = {}
        for read in reads:
            by_line.setdefault(read.site, []).append(read)
        assert node.constant
        for site, line in by_line.items():
            total = sum(read.constant or 0 for read in line)
            earlier = self._numbers.get((node.site, site)), self._numbers.get((node.site, site, 0))
            ratio = node.constant / total if total else 0.0
            self._numbers[node.site, site], self._numbers[node.site, site, 0] = ratio, total
            if earlier[0] is None:
                self.audit.look_again()
            is_tied = earlier[0] and total != earlier[1] and abs(ratio / earlier[0] - 1) < 1e-9
            if is_tied and line[0].inputs[0].node is not node.inputs[0].node:
                return replace(
                    blank,
                    cause=Break(cut=Cut.LEFT_TORCH, maker=line[0].maker()),
                    number=node.constant,
                )
        return None

    def _look_for_iterator(self, node: Node, blank: DeadTerm) -> None:
        """A sum over nothing is 0, but so is a term that is switched off."""
        if node.site is None or (node.site, 1) in self._searched:
            return
        self._searched.add((node.site, int((node.site, 0) in self._searched)))
        frame, code = sys._getframe(), node.site.code
        for _, name, iterator in iterators.used_up_in(self.program.optimizers, frame):
            used_up = iterators.describe(self.program.optimizers, iterator, frame)
            consumer = used_up.consumed_at.line if used_up.consumed_at else None
            lines = [
                n
                for n in bytecode.lines_reading(code, name)
                if n <= node.site.line and n != consumer
            ]
            if lines:
                self.audit.look_again()
                at = sites.locate(code.co_filename, lines[-1])
                self._over_iterator.setdefault(
                    id(iterator), replace(blank, iterator=used_up, iterated_at=at)
                )


def _is_single(shape: tuple[int, ...]) -> bool:
    return all(size == 1 for size in shape)


def _sums(root: Edge) -> Iterator[Node]:
    """The additions of single numbers that make up a loss."""
    pending = [root]
    seen: set[Node] = set()
    while pending and len(seen) < _MOST_TERMS:
        edge = pending.pop()
        node = edge.node
        if (
            node is None
            or node in seen
            or not edge.live
            or not all(_is_single(e.shape) for e in node.inputs)
        ):
            continue
        seen.add(node)
        if node.name in Ops.SUM:
            yield node
            pending += node.inputs
        elif (node.name in Ops.SCALING or node.name in Ops.REARRANGING) and sum(
            e.live for e in node.inputs
        ) == 1:
            pending += node.inputs


def _cuts_behind(term: Edge) -> Iterator[Node]:
    pending, seen = [term.node], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if cuts.cut_at(node):
            yield node
        else:
            pending += [edge.node for edge in node.inputs if not edge.live]


def _is_of_weights(node: Node) -> bool:
    is_plain = (
        node.name in Ops.WEIGHT_PENALTY
        or node.name in Ops.REARRANGING
        or node.function.kind is Kind.READ
    )
    sources = [edge for edge in node.inputs if edge.live]
    return (
        bool(is_plain)
        and all(edge.parameter and not _is_single(edge.shape) for edge in sources)
        and node.name != "index"
    )


def _is_accident(node: Node) -> bool:
    """A teacher's or a target's detached scores can make a constant term, and are meant to."""
    cut = cuts.cut_at(node)
    if cut is Cut.DETACHED:
        return _is_single(node.shape) and not node.inputs[0].parameter
    if cut is Cut.NO_GRAD:
        return not any(edge.parameter for edge in node.inputs)
    return cut in (Cut.NO_CREATE_GRAPH, Cut.LEFT_TORCH, Cut.DISCRETE)


def _left_out(trace: Trace, backward: Node, step: Step) -> dict[object, DeadTerm]:
    """The loss plus a penalty on the weights, where backward ran on the loss alone."""
    loss = backward.inputs[0].node
    if loss is None or (
        step.optimizer and any(g.get("weight_decay") for g in step.optimizer.param_groups)
    ):
        return {}
    sums = [user for user in loss.users if user.name in Ops.SUM]
    feeding = ancestors(trace.backwards) if sums else set()
    for node in (node for node in sums if node not in feeding):
        for edge in node.inputs:
            behind = ancestors([edge.node]) if edge.live and edge.node is not loss else set()
            entries = [n for n in behind if any(e.parameter for e in n.inputs)]
            if entries and behind.isdisjoint(feeding) and all(map(_is_of_weights, entries)):
                term = DeadTerm(
                    step=step.update.step,
                    added_at=node.location,
                    backward_at=backward.location,
                    of_weights=True,
                )
                return {node.site: term}
    return {}
