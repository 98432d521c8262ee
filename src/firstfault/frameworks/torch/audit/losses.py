"""What a loss is fed: probabilities in place of logits, or shapes that broadcast by accident."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit.check import Check, Step, module_name
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.trace.graph import Edge, Node, Trace, ancestors, chain, origin
from firstfault.observations.common import Shape
from firstfault.observations.misuse import OuterBroadcast, ScoredProbabilities
from firstfault.rules.misuse import judge_broadcast, judge_probabilities
from firstfault.watched import sites

_SQUASHED_BEFORE = {
    "cross_entropy": ("softmax", "sigmoid"),
    "binary_cross_entropy_with_logits": ("sigmoid", "softmax"),
    "multilabel_soft_margin_loss": ("sigmoid",),
    "nll_loss": ("softmax", "sigmoid"),
    "kl_div": ("softmax",),
    "ctc_loss": ("softmax",),
}
_FEWEST_ROWS = 4  # Of two classes; fewer numbers may sum to 1 by chance.
_MOST_ROWS = 64  # A cap on time.
_ROUNDING = 1e-3  # float16's epsilon.


class Probabilities(Check):
    rules = ("misuse/probabilities",)

    def on_score(self, trace: Trace, score: Score) -> None:
        node = score.node
        wrong = _SQUASHED_BEFORE.get(node.name)
        if wrong is None:
            return
        self.audit.checked("misuse/probabilities")
        # Unreduced, `nll_loss` is a way to pick each label's probability, as focal losses do.
        if node.name == "nll_loss" and not score.reduced:
            return
        source, shape = origin(score.predicted), score.predicted.shape
        classes = shape[1] if len(shape) > 1 and node.name in Ops.CLASS_LOSS else None
        if source and source.name in wrong:
            self._say(node, source, classes)
        elif node.name == "cross_entropy" and _sums_to_one(score.prediction):
            self._say(node, None, classes)

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        for node in trace.nodes:
            source = origin(node.inputs[0]) if node.name in Ops.NORMALISING and node.live else None
            if source and source.name == "softmax" and node in ancestors(trace.backwards):
                self._say(node, source, None if source.dim is None else source.shape[source.dim])

    def _say(self, loss: Node, activation: Node | None, classes: int | None) -> None:
        key = (loss.name, activation.site if activation else loss.site)
        if self.audit.is_first(self, key):
            seen = ScoredProbabilities(
                step=self.run.step,
                loss=loss.maker(),
                activation=activation.maker() if activation else None,
                module=module_name(activation.module) if activation else None,
                classes=classes,
            )
            self.audit.say(judge_probabilities(seen))


def _sums_to_one(scores: Tensor | None) -> bool:
    if scores is None or type(scores) is not Tensor or scores.dim() < 2 or scores.shape[1] < 2:
        return False
    rows = scores[:_MOST_ROWS].float()
    is_spread = rows.std() > 0 if rows.numel() >= 2 * _FEWEST_ROWS else torch.tensor(False)
    return bool(is_spread & (rows >= 0).all() & ((rows.sum(1) - 1).abs() < _ROUNDING).all())


class Broadcasts(Check):
    rules = ("misuse/broadcast",)

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        if any(node.from_model and not node.shape for node in trace.nodes):
            self.audit.checked("misuse/broadcast")
        outers = [node for node in trace.nodes if _is_outer(node)]
        feeding = ancestors(trace.backwards) if outers else set()
        # Whoever compares a tensor with itself, pair by pair, is after all pairs.
        if any(_is_pairwise(node) for node in outers):
            return
        for node in outers:
            operands = _operands(node)
            total = _averaged_whole(node)
            if total is None or not total.from_model:
                continue
            is_spelt_out = any(map(_is_unsqueezed, operands))
            is_difference = node.name == "sub" and not is_spelt_out
            is_loss = total in feeding or total.function.is_loss or is_difference
            of_predictions = all(edge.live for edge in operands) and not node.function.is_loss
            if is_loss and not (of_predictions and is_spelt_out):
                self._say(node, total)
                return

    def _say(self, node: Node, total: Node) -> None:
        one, other = (edge.shape for edge in _operands(node))
        calls = (n.call for n in ancestors([total]) if n.from_model and n.call is not total.call)
        models = (call for call in calls if call and call.training is not None)
        latest = max(models, key=lambda call: call.first_node, default=None)
        seen = OuterBroadcast(
            step=self.run.step,
            operation=node.maker(),
            shapes=(one, other),
            result=_joint(one, other),
            reduced_at=total.location,
            predicted_at=sites.location_of(latest.site) if latest else None,
        )
        self.audit.say(judge_broadcast(seen))


def _operands(node: Node) -> list[Edge]:
    return node.inputs[-2:] if node.name == "where" else node.inputs[:2]


def _joint(one: Shape, other: Shape) -> Shape:
    return tuple(torch.broadcast_shapes(one, other))


def _is_outer(node: Node) -> bool:
    """[n, 1, ...] against [n, ...], which gives [n, n, ...]."""
    broadcasts = any(node.name in ops for ops in (Ops.BINARY, Ops.ORDERING, Ops.BROADCASTING_LOSS))
    if len(node.inputs) < 2 or not broadcasts:
        return False
    low, high = sorted((edge.shape for edge in _operands(node)), key=len)
    if len(low) == len(high):
        return len(low) == 2 and low == high[::-1] != high and 1 in low
    return len(high) == len(low) + 1 and any(
        high[at] == 1 and high[:at] + high[at + 1 :] == low and _is_spread(low, high)
        for at in range(1, len(high))
    )


def _is_spread(low: Shape, high: Shape) -> bool:
    try:
        return math.prod(_joint(low, high)) > math.prod(low)
    except RuntimeError:
        return False


def _is_pairwise(node: Node) -> bool:
    first, second = map(_forms_of, _operands(node))
    return bool(first & second)


def _forms_of(edge: Edge) -> set[int]:
    """The tensors and operations that an operand was rearranged from."""
    nodes = list(chain(edge))
    sources = (n.inputs[0].ref for n in nodes if n.inputs and n.name in Ops.REARRANGING)
    return set(map(id, [edge.ref, *nodes, *sources]))


def _is_unsqueezed(edge: Edge) -> bool:
    maker = edge.node if edge.node and edge.node.name in Ops.REARRANGING else None
    return maker is not None and len(maker.inputs[0].shape) < len(maker.shape)


def _averaged_whole(outer: Node) -> Node | None:
    """The total over all its elements, if element-wise operations alone lead there."""
    if outer.function.is_loss and not outer.shape:
        return outer
    pending, made, total = [outer], {outer}, None
    while pending:
        node = pending.pop(0)
        for user in node.users:
            if user in made or user.function.kind in (Kind.READ, Kind.TEST):
                continue
            is_loss = user.name in Ops.BROADCASTING_LOSS
            if not user.shape and (is_loss or user.name in Ops.TOTAL):
                total = total or user
            elif user.shape == outer.shape and (is_loss or user.name in Ops.ELEMENTWISE):
                made.add(user)
                pending.append(user)
            else:
                return None
    # A matrix of weights or labels, one per pair, shows that pairs are meant.
    edges = (edge for node in (*made, total) if node for edge in node.inputs)
    makers = {edge.node for edge in edges if edge.shape == outer.shape} - made
    return total if all(maker and _is_outer(maker) for maker in makers) else None
