"""What a step's loss asks of the model, and how the model and a constant score at that."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.trace.graph import Edge, Node, ancestors, origin
from firstfault.frameworks.torch.trace.script import Operation, Value
from firstfault.watched.sites import Site

_IGNORED = -100  # PyTorch's default.
_UNLIKELY = 10.0  # Below the lowest score: a chance of under 1 in 20,000.
_DEALS = 12  # Of the targets to other samples. They give the noise to a fifth.
_BOUNDS = {
    "sigmoid": (0.0, 1.0),
    "hardsigmoid": (0.0, 1.0),
    "softmax": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "softsign": (-1.0, 1.0),
    "relu6": (0.0, 6.0),
    "log_softmax": (-math.inf, 0.0),
    **dict.fromkeys(("relu", "softplus", "exp", "abs"), (0.0, math.inf)),
}


class Kind(Enum):
    CLASSES = auto()
    LOGITS = auto()  # Of yes or no.
    PROBABILITIES = auto()
    SQUARES = auto()
    DISTANCES = auto()


_KINDS = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "gather"), Kind.CLASSES),
    "binary_cross_entropy_with_logits": Kind.LOGITS,
    "binary_cross_entropy": Kind.PROBABILITIES,
    **dict.fromkeys(("mse_loss", "sub"), Kind.SQUARES),
    **dict.fromkeys(("l1_loss", "smooth_l1_loss", "huber_loss"), Kind.DISTANCES),
}


class Bound(NamedTuple):
    """The model's last operation, where that limits its result."""

    operation: Operation
    low: float
    high: float


class Marks(NamedTuple):
    """Predictions and targets, a row for each. The figures are ours, without the loss's options."""

    kind: Kind
    predicted: Tensor
    target: Tensor

    @classmethod
    def joined(cls, parts: Sequence[Marks | None]) -> Marks:
        known = [part for part in parts if part]
        rows = [(part.predicted, part.target) for part in known]
        widths = {part.predicted.shape[1] for part in known}
        if len(widths) > 1 and known[0].kind is Kind.CLASSES:  # As where positions are pointed at.
            low = float(torch.cat([p.flatten() for p, _ in rows]).min()) - _UNLIKELY
            rows = [(F.pad(p, (0, max(widths) - p.shape[1]), value=low), t) for p, t in rows]
        elif len(widths) > 1:  # Lengths differ.
            rows = [(p.reshape(-1, 1), t.reshape(-1, 1)) for p, t in rows]
        return cls(known[0].kind, *map(torch.cat, zip(*rows, strict=True)))

    @property
    def figure(self) -> float:
        kind, predicted, target = self
        if kind is Kind.CLASSES:
            return float(F.cross_entropy(predicted, target))
        if kind in (Kind.LOGITS, Kind.PROBABILITIES):
            logits = predicted if kind is Kind.LOGITS else predicted.logit(1e-7)
            return float(F.binary_cross_entropy_with_logits(logits, target))
        return float((predicted - target).abs().pow(2 if kind is Kind.SQUARES else 1).mean())

    @property
    def chance(self) -> float:
        """The figure of the best answer that ignores the input."""
        kind, predicted, target = self
        if kind is Kind.CLASSES:
            return float(
                torch.special.entr(target.unique(return_counts=True)[1] / len(target)).sum()
            )
        best = target.median(0).values if kind is Kind.DISTANCES else target.mean(0)
        best = best.logit(1e-7) if kind is Kind.LOGITS else best
        return self._replace(predicted=best.expand_as(predicted)).figure

    def crossed(self) -> tuple[float, float]:
        """The figure against the targets of other samples, and how much chance moves that."""
        generator, rows = torch.Generator().manual_seed(0), len(self.target)
        orders = (torch.randperm(rows, generator=generator, device="cpu") for _ in range(_DEALS))
        figures = [self._replace(target=self.target[order]).figure for order in orders]
        mean = sum(figures) / _DEALS
        return mean, math.sqrt(sum((figure - mean) ** 2 for figure in figures) / (_DEALS - 1))

    @property
    def labels(self) -> Tensor | None:
        if self.kind is Kind.CLASSES:
            return self.target
        is_binary = self.kind in (Kind.LOGITS, Kind.PROBABILITIES) and self.target.shape[1] == 1
        return self.target[:, 0].round() if is_binary else None


@dataclass(frozen=True)
class Goal:
    kind: Kind
    name: str
    site: Site | None
    pairs: tuple[tuple[Value, Value], ...]  # Prediction and target, of each backward pass.
    ignored: int
    bound: Bound | None
    is_one_of_several: bool

    def marks(self, held: Mapping[int, Tensor]) -> Marks:
        parts = (self._rows(*(held[id(v.ref)].detach() for v in pair)) for pair in self.pairs)
        return Marks.joined([Marks(self.kind, *part) for part in parts])

    def _rows(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind is not Kind.CLASSES:
            rows = len(predicted) if predicted.dim() else 1
            return predicted.float().reshape(rows, -1), target.float().reshape(rows, -1)
        if self.name != "gather" and predicted.dim() > 2:
            predicted = predicted.movedim(1, -1)
            target = target.movedim(1, -1) if target.is_floating_point() else target
        target = (target.argmax(-1) if target.is_floating_point() else target).reshape(-1).long()
        kept = (target != self.ignored) & (target >= 0)
        return predicted.float().reshape(-1, predicted.shape[-1])[kept], target[kept]


def goal_of(scores: list[Score], roots: list[Node]) -> Goal | None:
    """The first loss. None unless all that the model's results go into has targets from the data.

    That leaves out adversarial training, policy gradients and targets that a model computes.
    """
    feeding = ancestors(roots)
    losses = {s.node: s for s in scores if s.is_loss and s.node in feeding and s.weights is None}
    first = next(iter(losses.values()), None)
    if first is None or first.node.name not in _KINDS:
        return None
    if first.node.function.is_loss:  # Of a long accumulation, only the first passes are scored.
        alike = (n for n in feeding if (n.site, n.name) == (first.node.site, first.node.name))
        losses |= {n: replace(first, node=n) for n in sorted(alike, key=lambda n: n.number)}
    others = {
        node: s
        for node, s in losses.items()
        if node.site is not first.node.site or node.name != first.node.name
    }
    losses = {node: score for node, score in losses.items() if node not in others}
    if len(losses) != len(roots) or (others and not all(map(_is_supervised, scores))):
        return None
    kind, pairs = _KINDS[first.node.name], []
    for node, score in losses.items():
        predicted, target = score.predicted, node.inputs[1 - score.side]
        is_alike = kind is Kind.CLASSES or predicted.shape == target.shape
        if score.target is None or node.site is not first.node.site or not is_alike:
            return None
        if _is_constant(target):
            return None
        pairs.append((predicted.value, target.value))
    if _has_other_terms(roots, {*losses, *others}):
        return None
    ignored = _IGNORED if first.ignore_index is None else first.ignore_index
    last = origin(first.predicted)
    if last and kind is Kind.CLASSES and last.name == "log_softmax":
        last = origin(last.inputs[0])
    return Goal(
        kind, first.node.name, first.node.site, tuple(pairs), ignored, _bound(last), bool(others)
    )


def _bound(last: Node | None) -> Bound | None:
    """Through a factor or an offset, as in `5 * x.sigmoid()`."""
    if last is None or not last.inputs:
        return None
    name, operation = last.name.rstrip("_"), last.operation
    if name in ("mul", "add") and last.constant and (inner := _bound(origin(last.inputs[0]))):
        ends = (x * last.constant if name == "mul" else x + last.constant for x in inner[1:])
        return Bound(inner.operation, *sorted(ends))
    if name in ("clamp", "clip"):
        given = dict(zip(("min", "max"), operation.args[1:], strict=False)) | operation.kwargs
        low, high = given.get("min", -math.inf), given.get("max", math.inf)
        return Bound(operation, low, high) if {type(low), type(high)} <= {int, float} else None
    return Bound(operation, *_BOUNDS[name]) if name in _BOUNDS else None


def _is_supervised(score: Score) -> bool:
    """A loss for each sample may be weighed by a reward."""
    is_plain = score.reduced and score.weights is None and score.target is not None
    return is_plain and not _is_constant(score.node.inputs[1 - score.side])


def _is_constant(target: Edge) -> bool:
    maker = origin(target)
    return bool(maker and maker.name.startswith(("ones", "zeros", "full")))


def _has_other_terms(roots: list[Node], losses: set[Node]) -> bool:
    """Besides penalties on weights: whether a layer's result reaches the loss in another way."""
    seen, pending = set(roots), [root for root in roots if root not in losses]
    while pending:
        inputs = pending.pop().inputs
        is_layer = any(edge.parameter and len(edge.shape) > 1 for edge in inputs)
        if is_layer and any(not edge.parameter and edge.shape for edge in inputs):
            return True
        makers = {edge.node for edge in inputs if edge.node and edge.live} - seen - losses
        seen |= makers
        pending += makers
    return False
