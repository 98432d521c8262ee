"""Randomness that `eval()` does not turn off. The check of modes has a scored `F.dropout`."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit.check import AuditContext, Step, module_name
from firstfault.frameworks.torch.audit.experiment import Bench, as_in_evaluation
from firstfault.frameworks.torch.audit.modes import samples_on_purpose
from firstfault.frameworks.torch.audit.validation.evaluations import (
    EvaluationCheck,
    Scored,
    compared,
)
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.base.encoding import refs_in
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.trace.graph import Node, Trace
from firstfault.observations.validation import Comparison, RandomEvaluation
from firstfault.rules.validation import judge_randomness
from firstfault.watched import sites

_DRAWS = ("rand", "rand_like", "randn", "randn_like", "normal", "normal_", "uniform_")
_COINS = ("bernoulli", "bernoulli_")
_APPLIES = ("mul", "mul_", "add", "add_")
_MOST_TARGETS = 16  # For each sample. More are a reconstruction, whose noise is part of the task.
_MOST_ROUNDS = 4  # Evaluations; a cap on time.


class Culprit(NamedTuple):
    kind: str
    draw: Node
    uses: dict[Node, int]  # The operations that apply it, and which operand it is.


class RandomValidation(EvaluationCheck):
    rules = ("learning/random-validation",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._suspect: tuple[RandomEvaluation, Call] | None = None
        self._rounds: dict[sites.Site | None, int] = {}
        self._is_tried = False  # In the present trace.

    def on_evaluation(self, key: Tensor, scored: Scored) -> None:
        call, rounds = scored.call, self._rounds.get(scored.call.site, 0)
        if call.training or self._is_tried or rounds >= _MOST_ROUNDS:
            return
        self.audit.checked(*self.rules)
        if (culprit := _culprit(scored)) is None:
            return
        self._is_tried, self._rounds[call.site] = True, rounds + 1
        bench = Bench(self.audit.replayer, scored.trace, scored.score)
        subject = "the effect of randomness on an evaluation"
        if found := bench.conduct(subject, partial(_without, scored, culprit), self.rules):
            seen = RandomEvaluation(
                step=self.run.step,
                model=module_name(scored.model) or "the model",
                op=culprit.draw.name,
                module=module_name(culprit.draw.module) if culprit.kind != "stray layer" else None,
                kind=culprit.kind,
                scores=found,
                places=(
                    (culprit.draw.location, "this is random in eval mode too"),
                    *((use.location, "it is applied here") for use in list(culprit.uses)[:1]),
                    (sites.location_of(call.site), "the model is evaluated here"),
                ),
            )
            self._suspect = seen, call

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        suspect, self._suspect, self._is_tried = self._suspect, None, False
        if suspect is None:
            return
        seen, call = suspect
        is_meant = samples_on_purpose(self.audit.recorder.tape, trace, call)
        # Noise is a fault only once it is seen to cost something, which takes a trained model.
        is_open = not is_meant and seen.kind == "noise" and not seen.scores.is_better
        self.wants_another = is_open and self._rounds.get(call.site, 0) < _MOST_ROUNDS
        if not is_open:
            self._rounds[call.site] = _MOST_ROUNDS
        if not is_meant:
            self.audit.say(judge_randomness(seen))

    def on_new_run(self) -> None:
        self._rounds.clear()

    def forget_tensors(self) -> None:
        self._suspect = None


def _culprit(scored: Scored) -> Culprit | None:
    nodes = sorted((n for n in scored.score.feeding if n.call is scored.call), key=_number)
    inside = {id(module) for module in structure.modules_of(scored.model)}
    for node in nodes:
        if node.name == "scaled_dot_product_attention" and _dropout_of(node):
            return Culprit("attention", node, {})
        if node.training and (layer := node.module) is not None:
            is_stray = layer.training and id(layer) not in inside and "dropout" in node.name
            if scored.labels is not None and not layer.training and "dropout" in node.name:
                return Culprit("function", node, {})
            return Culprit("stray layer", node, {}) if is_stray else None
    return _drawn(scored, nodes)


def _drawn(scored: Scored, nodes: list[Node]) -> Culprit | None:
    """Noise of a fixed size. That of a VAE or a policy has a size that the model computes."""
    target, given = scored.score.target, scored.given
    is_text = scored.score.classifies and not given.is_floating_point()
    if target is None or (target.numel() > _MOST_TARGETS * len(given) and not is_text):
        return None
    pure: dict[Node, tuple[Node | None, bool]] = {}  # Its draw if any, and whether it is a mask.
    found: Culprit | None = None
    for node in nodes:
        sources = [pure.get(edge.node) if edge.node else None for edge in node.inputs]
        if None not in sources and (sources or node.name in Ops.BLANK or "new_" in node.name):
            drawn = [source for source in sources if source and source[0]]
            draw = node if node.name in _DRAWS + _COINS else drawn[0][0] if drawn else None
            is_mask = node.name in _COINS or node.name in Ops.ORDERING or node.name in Ops.FLAT
            pure[node] = draw, is_mask or any(mask for _, mask in drawn)
        elif any(source and source[0] for source in sources):
            place, (draw, is_mask) = next((n, s) for n, s in enumerate(sources) if s and s[0])
            other = node.inputs[1 - place] if len(sources) == 2 else None
            if other is None or draw is None or node.name not in _APPLIES:
                return None
            is_hidden = bool(other.node and other.node.from_model)
            if is_mask != node.name.startswith("mul") or (is_mask and not is_hidden):
                return None
            found = found or Culprit("mask" if is_mask else "noise", draw, {})
            found.uses[node] = place
    if found and found.kind == "noise":
        # A channel's noise, between the encoder and the decoder of a message, is part of the task.
        is_message = not given.is_floating_point() or bool(((given == 0) | (given == 1)).all())
        return None if is_message or target.numel() == given.numel() else found
    return found


def _without(scored: Scored, culprit: Culprit, bench: Bench) -> Comparison | None:
    def switch(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if node in culprit.uses and len(args) > 1:
            noise = args[place := culprit.uses[node]]
            is_mask = node.name.startswith("mul")
            calm = noise.float().mean().to(args[1 - place].dtype) if is_mask else 0
            still = torch.zeros_like(noise, dtype=args[1 - place].dtype) + calm
            return (*args[:place], still, *args[place + 1 :]), kwargs
        if node.name == "scaled_dot_product_attention" and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        return (args, kwargs) if culprit.uses else as_in_evaluation(node, args, kwargs)

    before, after = scored.scores(bench), scored.scores(bench, None, switch)
    return compared(*before, after[1]) if before and after else None


def _dropout_of(node: Node) -> bool:
    args, kwargs = node.operation.args, node.operation.kwargs or {}
    share = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    return not refs_in(share) and type(share) is float and share > 0


def _number(node: Node) -> int:
    return node.number
