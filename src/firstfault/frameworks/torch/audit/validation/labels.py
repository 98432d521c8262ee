"""An evaluation whose labels mean something else than in training, or belong to other samples."""

from __future__ import annotations

import ast
from collections import Counter
from dataclasses import dataclass, field, replace

from torch import Tensor

from firstfault.frameworks.torch.audit.check import AuditContext, Step, module_name
from firstfault.frameworks.torch.audit.validation.evaluations import EvaluationCheck, Scored, Source
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.trace.graph import Trace
from firstfault.observations.learning import Parting
from firstfault.observations.validation import OtherClasses, Unpaired
from firstfault.rules.validation import judge_classes, judge_unpaired
from firstfault.training import data_lines
from firstfault.training.learning import confusions, trends
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap
from firstfault.watched.origins import Origins, Spot

_LEARNT = 0.5  # Of the first loss. Until then, a model may sort clusters wrongly by chance.
_MOST_ROUNDS = 8  # Evaluations that are looked at; they lie ever further apart.
_MOST_LABELS = 4096  # Of one batch; a cap on time.


@dataclass
class _Training:
    source: Source
    rounds: Counter[object] = field(default_factory=Counter)  # By the evaluated set.
    sound: set[object] = field(default_factory=set)  # Those on which the model does well.


@dataclass
class _Round:
    """One evaluation of one set."""

    known: _Training
    source: Source
    model: str
    scored_at: sites.Site | None
    pairs: list[tuple[int, int]] = field(default_factory=list)  # Each label, and its prediction.


class OtherLabels(EvaluationCheck):
    rules = ("learning/validation-labels",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._models: IdentityMap[_Training] = IdentityMap()
        self._open: dict[object, _Round] = {}  # Of the present trace.
        self._found: list[tuple[_Training, OtherClasses]] = []

    def forget_tensors(self) -> None:
        self._models.clear()
        self._open, self._found = {}, []

    def on_training(self, key: Tensor, given: Tensor, source: Source) -> None:
        (self._models.get(key) or self._models.put(key, _Training(source))).source = source

    def on_evaluation(self, key: Tensor, scored: Scored) -> None:
        known, which, history = self._models.get(key), scored.source.key, self.run.latest
        if not (known and history and history.has_targets) or history.is_diagnosed:
            return
        if which in known.sound or known.rounds.total() >= _MOST_ROUNDS:
            return
        if which not in self._open:
            model = module_name(scored.model) or "the model"
            self._open[which] = _Round(known, scored.source, model, scored.score.node.site)
        self._open[which].pairs += _pairs_of(scored)

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        rounds, self._open = self._open, {}
        if rounds:
            self.wants_another = False
        for which, own in rounds.items():
            own.known.rounds[which] += 1
            if len(own.pairs) < confusions.FEWEST_PAIRS:
                continue
            self.audit.checked(*self.rules)
            if confusions.is_sound(own.pairs):
                own.known.sound.add(which)
            elif not (self._has_learnt_something() and self._explain(own)):
                self.wants_another = own.known.rounds.total() < _MOST_ROUNDS
            else:
                own.known.rounds[which] = _MOST_ROUNDS

    def after_update(self, update: Update) -> None:
        self.finish()

    def finish(self) -> None:
        """By now the other sets of this round have been evaluated."""
        found, self._found = self._found, []
        for known, seen in found:
            has_other = bool(known.sound - {known.source.key})
            self.audit.say(judge_classes(replace(seen, has_other_evaluation=has_other)))

    def _has_learnt_something(self) -> bool:
        history = self.run.latest
        return bool(history and (trends.level(history) or 0) < _LEARNT * (history.first_loss or 0))

    def _explain(self, own: _Round) -> bool:
        from firstfault.training.learning.numberings import own_numberings
        from firstfault.training.learning.orders import parted_orders

        trained, renamed = own.known.source, confusions.renaming(own.pairs)
        if not (renamed or confusions.is_unrelated(own.pairs)):
            return False
        origins = data_lines.origins_in(own.source.files() + trained.files())
        scored_at, history = sites.location_of(own.scored_at), self.run.latest
        assert history
        if renamed:
            start = _start(origins, own.source, own.scored_at)
            lines = own_numberings(origins, start, _start(origins, trained, None)) if start else []
            made = [spot.location() for spot in own.source.history(origins)[:1]]
            seen = OtherClasses(
                step=self.run.step,
                model=own.model,
                renaming=renamed,
                numbered_at=tuple(dict.fromkeys(spot.location() for spot in lines)),
                places=(*((at, "the set is made here") for at in made), (scored_at, "scored here")),
                is_stored=own.source.feed is not None,
            )
            self._found.append((own.known, seen))
            self.audit.look_again()  # So that the next update is heard of.
            return True
        for source in (trained, own.source):
            loader = _start(origins, source, None)
            fields = [(loader[0], (place,)) for place in (0, 1)] if loader else []
            found = (
                parted_orders(origins, fields[0], fields[1], [source.dataset()]) if fields else []
            )
            if found and not Parting(reorderings=tuple(found)).may_be_meant:
                history.is_diagnosed = True
                unpaired = Unpaired(
                    step=self.run.step,
                    samples=len(own.pairs),
                    accuracy=confusions.accuracy(own.pairs),
                    chance=confusions.chance(own.pairs),
                    loss=trends.level(history) or 0.0,
                    reorderings=tuple(found),
                    scored_at=scored_at,
                )
                return self.audit.say(judge_unpaired(unpaired))
        return False


def _start(
    origins: Origins, source: Source, scored_at: sites.Site | None
) -> tuple[Spot, tuple[int, ...]] | None:
    """The loader and its second field, or else the line that has the labels in hand."""
    site = source.feed.created_at if source.feed else None
    if call := site and origins.call_at(site, "DataLoader"):
        return call, (1,)
    file = scored_at.code.co_filename if scored_at else ""
    calls = origins.sources.nodes(file, ast.Call | ast.Compare) if scored_at else []
    node = next((node for node in calls if scored_at and node.lineno == scored_at.line), None)
    return (Spot(file, node), ()) if node else None


def _pairs_of(scored: Scored) -> list[tuple[int, int]]:
    """Empty unless each sample has one class."""
    predicted, labels, name = scored.score.prediction, scored.score.target, scored.score.node.name
    if predicted is None or labels is None or labels.numel() != len(scored.given):
        return []
    if name.startswith("binary_cross_entropy") and scored.labels is None:
        predicted = predicted > (0 if "logits" in name else 0.5)
    elif scored.labels is not None or name in Ops.CLASS_LOSS:
        if predicted.dim() != 2 or labels.is_floating_point():
            return []
        predicted = predicted.argmax(1)
    elif name != "eq":
        return []
    if predicted.numel() != labels.numel():
        return []
    own = (part.flatten()[:_MOST_LABELS].tolist() for part in (labels, predicted))
    pairs = [pair for pair in zip(*own, strict=True) if pair[0] >= 0]
    is_whole = all(number % 1 == 0 for pair in pairs for number in pair)
    return [(int(label), int(answer)) for label, answer in pairs] if is_whole else []
