"""Labels that are tokens of the input, and whether the model can see them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firstfault.frameworks.torch.audit.check import AuditContext, Check
from firstfault.frameworks.torch.audit.experiment import Bench, differs
from firstfault.frameworks.torch.audit.scores import Score, rows_of
from firstfault.frameworks.torch.base import structure, text_models
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.names import find_names
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.trace.graph import ModelInput, Node, Trace, ancestors, chain
from firstfault.observations.leak import Probe, VisibleTokens
from firstfault.rules.leak import is_learnt, judge_tokens
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_FEWEST_LABELS = 12
_FEWEST_KINDS = 4
_LEAST_MATCH = 0.7  # A masked language model is shown a tenth of its labels on purpose.
_PROBES = 8
_MOST_ROUNDS = 4
_MASKED_SHARE = 7  # One position in this many, as in BERT's training.
_FIRST_RETRY = 16


@dataclass
class Alignment:
    """The labels, laid over one input. Everything here has the time axis last."""

    given: ModelInput
    axis: int  # The input's time axis.
    offset: int
    tokens: Tensor
    labels: Tensor
    rows: Tensor  # For each position, its row among the predictions; -1 if it has none.
    scored: Tensor
    matching: Tensor

    @property
    def share(self) -> float:
        return int(self.matching.sum()) / int(self.scored.sum())

    def restore(self, tokens: Tensor) -> Tensor:
        return (tokens if self.axis else tokens.T).contiguous().to(self.given.copy.device)


@dataclass
class _Watch:
    next_try: float = 0


class TokenLeaks(Check):
    rules = ("leak/label-in-input",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._watches: dict[object, _Watch] = {}
        self._mask_tokens: IdentityMap[int] = IdentityMap()  # Of the models trained with masks.
        self._reported: IdentityMap[VisibleTokens] = IdentityMap()

    def on_new_run(self) -> None:
        self._watches.clear()

    def on_score(self, trace: Trace, score: Score) -> None:
        key = (score.node.site, score.node.grad_enabled, score.weights is None)
        watch, now = self._watches.setdefault(key, _Watch()), self.audit.schedule.updates
        if not score.classifies or now < watch.next_try:
            return
        feeding = ancestors([score.node])
        calls = {node.call for node in feeding}
        inputs = [g for g in trace.model_inputs if g.call in calls and g.name != "labels"]
        found = [best for given in inputs if (best := _best_alignment(given, score))]
        if not found:
            return
        self.audit.checked("leak/label-in-input")
        watch.next_try = math.inf
        for alignment in found:
            self._learn_mask(alignment)
        reporter = []
        for alignment in (a for a in found if a.share >= _LEAST_MATCH):
            bench = Bench(self.audit.replayer, trace, score.node)
            models = modules_in(alignment.given.call.args[:1])
            mask_token = self._mask_tokens.get(models[0]) if models else None
            probe = bench.conduct(
                "whether labels are visible in the input",
                functools.partial(_probe, bench, score, alignment, mask_token),
                self.rules,
            )
            if probe and not probe.depends and alignment.offset:
                return  # A causal decoder gets these labels; other inputs are there to be copied.
            if probe and models:
                reporter.append(
                    (models[0], self._describe(trace, score, alignment, models[0], probe))
                )
        for model, seen in reporter:
            if judge_tokens(seen):
                self._report(model, seen, watch)
                return

    def _report(self, model: nn.Module, seen: VisibleTokens, watch: _Watch) -> None:
        """Said at once, and again when the model has learnt enough for figures to tell."""
        earlier = self._reported.get(model)
        if earlier is None:
            self._reported.put(model, named := replace(seen, model=find_names().module(model)))
            self.audit.say(judge_tokens(named))
        elif is_learnt(seen.probe) and not is_learnt(earlier.probe):
            self._reported.put(
                model, revised := replace(earlier, probe=seen.probe, probed_at=seen.step)
            )
            self.audit.say(judge_tokens(revised), revised=True)
        self.audit.follows_leak = not is_learnt(seen.probe)
        if self.audit.follows_leak:
            watch.next_try = max(_FIRST_RETRY, 2 * self.audit.schedule.updates - _FIRST_RETRY // 2)

    def _learn_mask(self, alignment: Alignment) -> None:
        hidden = alignment.tokens[:, : alignment.scored.shape[1]][
            alignment.scored & ~alignment.matching
        ]
        if (
            not alignment.offset
            and alignment.share < 0.5
            and (token := _commonest(hidden)) is not None
        ):
            for model in modules_in(alignment.given.call.args[:1]):
                self._mask_tokens.put(model, token)

    def _describe(
        self, trace: Trace, score: Score, alignment: Alignment, model: nn.Module, probe: Probe
    ) -> VisibleTokens:
        tokens = alignment.tokens[:, : alignment.scored.shape[1]]
        hidden = tokens[alignment.scored & ~alignment.matching]
        is_masked_model = self._mask_tokens.get(model) is not None or any(
            "MaskedLM" in type(module).__name__ for module in structure.modules_of(model)
        )
        feeding = ancestors([score.node])
        mixer = next(
            (
                n
                for n in trace.nodes
                if n in feeding and n.name in Ops.MIXES_POSITIONS and n.module_ref
            ),
            None,
        )
        return VisibleTokens(
            step=self.run.step,
            model="",
            argument=alignment.given.name,
            offset=alignment.offset,
            scored=int(alignment.scored.sum()),
            matching=int(alignment.matching.sum()),
            selective=_is_selective(tokens, alignment.scored),
            masked_model=is_masked_model and (not len(hidden) or _commonest(hidden) is not None),
            training=score.node.grad_enabled,
            probe=probe,
            called_at=sites.location_of(alignment.given.call.site),
            scored_at=score.node.location,
            mixed_at=mixer.location if mixer else None,
        )


def next_token_axis(tokens: Tensor, score: Score) -> int | None:
    """The axis along which the labels are the tokens that follow, if they are."""
    given = ModelInput(None, 0, None, tokens)  # type: ignore[arg-type]
    best = _best_alignment(given, score) if score.classifies else None
    return best.axis if best and best.offset and best.share > 0.9 else None


def _best_alignment(given: ModelInput, score: Score) -> Alignment | None:
    tokens = given.copy
    if tokens.is_floating_point() or tokens.dim() != 2 or score.target is None:
        return None
    candidates = [
        a for a in _alignments(given, score, score.target.cpu().flatten()) if _is_telling(a)
    ]
    return max(candidates, key=lambda a: (a.share, a.offset), default=None)


def _alignments(given: ModelInput, score: Score, target: Tensor) -> Iterator[Alignment]:
    counts = target != (-100 if score.ignore_index is None else score.ignore_index)
    if score.weights is not None:
        counts &= score.weights.cpu().flatten() != 0
    rows = torch.arange(len(target), device="cpu")
    selection = next((n.mask for n in chain(score.predicted) if n.mask is not None), None)
    if selection is not None and int(selection.sum()) == len(target):
        spread = torch.full((selection.numel(),), -1, device="cpu")
        rows = spread.masked_scatter(selection.cpu().flatten(), rows)
    for axis in (1, 0):
        tokens = given.copy.cpu() if axis else given.copy.cpu().T
        sequences, length = tokens.shape
        width, rest = divmod(len(rows), sequences)
        if rest or length < 2 or width not in (length, length - 1):
            continue
        layouts = [rows.view(sequences, width), rows.view(width, sequences).T]
        for grid in layouts if axis else layouts[::-1]:
            labels, present = target[grid], (grid >= 0) & counts[grid]
            for offset in (0, 1):
                shown = F.pad(tokens[:, offset:], (0, offset), value=-1)[:, :width]
                scored = present & (shown >= 0)
                yield Alignment(
                    given, axis, offset, tokens, labels, grid, scored, scored & (labels == shown)
                )


def _is_telling(alignment: Alignment) -> bool:
    labels = alignment.labels[alignment.scored]
    return len(labels) >= _FEWEST_LABELS and len(labels.unique()) >= _FEWEST_KINDS


def _commonest(tokens: Tensor) -> int | None:
    """The token that makes up most of these."""
    if len(tokens) < 2:
        return None
    token = int(tokens.mode().values)
    return token if (tokens == token).float().mean() >= 0.6 else None


def _is_selective(tokens: Tensor, scored: Tensor) -> bool:
    """Scored positions lie scattered among other real tokens: not a prompt, and not padding."""
    skipped = tokens[~scored]
    runs = int((scored[:, 1:] & ~scored[:, :-1]).sum())
    return len(skipped.unique()) >= _FEWEST_KINDS and runs >= max(3, 0.25 * int(scored.sum()))


def _probe(bench: Bench, score: Score, alignment: Alignment, mask_token: int | None) -> Probe:
    def predict(tokens: Tensor | None = None) -> tuple[Tensor, Node]:
        reading = bench.run({} if tokens is None else {alignment.given: alignment.restore(tokens)})[
            score.node
        ]
        return rows_of(reading.operands[0], score.node).cpu(), reading.node

    before, replayed = predict()
    rows, tokens, offset = alignment.rows, alignment.tokens, alignment.offset
    kinds = alignment.labels[alignment.matching].unique()
    tried = depends = follows = 0
    sees_later = sees_earlier = False
    for turn in range(_MOST_ROUNDS):
        # The first turn changes one token, which shows in which direction changes travel.
        places = _places(alignment.matching, turn)[: None if turn else 1]
        changed = tokens.clone()
        for sequence, at in places:
            others = kinds[kinds != tokens[sequence, at + offset]]
            changed[sequence, at + offset] = others[(7 * sequence + 3 * at + turn) % len(others)]
        after = predict(changed)[0]
        moved = differs(before, after).any(1)[rows] & (rows >= 0)
        for sequence, at in places:
            tried += 1
            depends += bool(moved[sequence, at])
            follows += bool(after[rows[sequence, at]].argmax() == changed[sequence, at + offset])
        if not turn:
            sequence, at = places[0]
            line = moved[sequence]
            if not offset and int(moved[:, at].sum()) > int(line.sum()):  # Time runs the other way.
                line, at = moved[:, at], sequence
            sees_later, sees_earlier = bool(line[:at].any()), bool(line[at + 1 :].any())
        if not depends or tried >= _PROBES:
            break
    probe = Probe(
        tried=tried,
        depends=depends,
        follows=follows,
        sees_later=sees_later,
        sees_earlier=sees_earlier,
    )
    if not depends:
        return probe
    labels = alignment.labels
    loss = float(F.cross_entropy(before[rows[alignment.scored]].float(), labels[alignment.scored]))
    probe = replace(
        probe, bottleneck=has_bottleneck(replayed, tokens.shape[0], tokens.shape[1]), loss=loss
    )
    mask_token = text_models.mask_token() if mask_token is None and not offset else mask_token
    if mask_token is None or offset:
        return probe
    order = alignment.scored.flatten().cumsum(0).view_as(alignment.scored)
    hidden = alignment.scored & (
        (order % _MASKED_SHARE == 3) | _is_selective(tokens[:, : order.shape[1]], alignment.scored)
    )
    masked = tokens.masked_fill(F.pad(hidden, (0, tokens.shape[1] - hidden.shape[1])), mask_token)
    return replace(
        probe,
        honest_loss=float(
            F.cross_entropy(predict(masked)[0][rows[hidden]].float(), labels[hidden])
        ),
    )


def _places(matching: Tensor, turn: int) -> list[tuple[int, int]]:
    """One position in each sequence, from the middle of those whose label it holds."""
    places = []
    for sequence, line in enumerate(matching):
        if positions := line.nonzero().flatten().tolist():
            places.append(
                (
                    len(positions),
                    sequence,
                    positions[(len(positions) // 2 + turn * (sequence + 1)) % len(positions)],
                )
            )
    fullest = max(count for count, _, _ in places)
    # The first is from a full sequence in the middle, so that it has neighbours on all sides.
    places.sort(key=lambda place: (place[0] < min(3, fullest), abs(place[1] - len(matching) // 2)))
    return [(sequence, at) for _, sequence, at in places]


def has_bottleneck(loss: Node, sequences: int, length: int) -> bool:
    """Whether the input passes through a tensor that has no time axis, as in an autoencoder."""

    def has_time(shape: tuple[int, ...]) -> bool:
        sizes, lengths = [size for size in shape if size > 1], range(length - 1, length + 2)
        is_flat = any(size == sequences * n for size in sizes for n in lengths) and len(sizes) > 1
        features = 0 if shape[-1] == 1 else 1  # A norm's statistics have one value per position.
        has_axes = len(sizes) >= 1 + (sequences > 1) + features
        return is_flat or (has_axes and any(size in lengths for size in sizes))

    timed: set[Node] = set()
    for node in sorted(ancestors([loss.inputs[0].node]), key=lambda n: n.number):
        for edge in node.inputs:
            if edge.floating and edge.node in timed and edge.shape and not has_time(edge.shape):
                return True
        if any(edge.node in timed for edge in node.inputs) or (
            node.from_model and node.shape and has_time(node.shape)
        ):
            timed.add(node)
    return False
