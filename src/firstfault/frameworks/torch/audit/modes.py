"""Train mode and eval mode, beside what the program then does with the model."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch import nn

from firstfault.frameworks.torch.audit import experiment
from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step, Streaks
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.names import find_names
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.trace.graph import Node, Trace, ancestors, drops, keeps_statistics
from firstfault.observations.misuse import TrainedInEvalMode, ValidatedInTrainMode
from firstfault.rules.misuse import judge_training_mode, judge_validation_mode
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_IN_A_ROW = 2
_CALLS_WAITED = 16


@dataclass(eq=False)
class Switch:
    training: bool
    site: sites.Site | None
    by_loading: bool = False
    first_call: tuple[sites.Site | None, bool] | None = None  # Its line and its grad mode.


@dataclass
class History:
    latest: Switch
    flip: Switch | None = None  # The last call that changed the mode.


class Switches(Check):
    """What a model did first after `train()` or `eval()` shows what the call was for."""

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self.histories: IdentityMap[History] = IdentityMap()
        self._modes: list[tuple[nn.Module, bool]] = []
        self._calls_left = 0

    def before_switch(self, frame: FrameType, args: Any, kwargs: Any, result: None) -> None:
        root, effects = args[0], self.audit.recorder.effects
        models = [
            m
            for m in structure.modules_of(root)
            if m is root or effects.get(m) or self.histories.get(m)
        ]
        self._modes = [(model, getattr(model, "training", True)) for model in models]

    def after_switch(self, frame: FrameType, args: Any, kwargs: Any, result: Any) -> None:
        modes, self._modes = self._modes, []
        site = sites.user_site(frame)
        for model, before in modes:
            switch, earlier = Switch(model.training, site), self.histories.get(model)
            flip = switch if model.training != before else earlier.flip if earlier else None
            self.histories.put(model, History(switch, flip))
        self._calls_left = _CALLS_WAITED
        self.audit.await_model_call()

    def on_pretrained(self, frame: FrameType, model: nn.Module) -> None:
        switch = Switch(False, sites.user_site(frame), by_loading=True)
        self.histories.put(model, History(switch, switch))

    def on_model_call(self, call: Call, module: nn.Module) -> None:
        if history := self.histories.get(module):
            for switch in filter(None, (history.latest, history.flip)):
                switch.first_call = switch.first_call or (call.site, call.grad)
        self._calls_left = max(0, self._calls_left - 1)
        if self._calls_left:
            self.audit.await_model_call()


class TrainingMode(Check):
    rules = ("misuse/eval-mode",)

    def __init__(self, audit: AuditContext, switches: Switches) -> None:
        super().__init__(audit)
        self._switches = switches
        self._streaks = Streaks()
        self._trained: IdentityMap[int] = IdentityMap()  # In train mode, and by which optimizer.

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        if step is None or not trace.backwards:
            return
        self.audit.checked("misuse/eval-mode")
        sensitive = [node for node in trace.nodes if node.training is not None]
        feeding = ancestors(trace.backwards) if sensitive else set()
        calls = {
            node.call: None for node in sensitive if node in feeding and node.live and node.call
        }
        found = [(call, model) for call in calls for model in modules_in(call.args[:1])]
        models = list({(id(m), c.site, c.training): (c, m) for c, m in found}.values())
        for call, model in models:
            if not any(
                step.norms.get(id(parameter)) for parameter in structure.parameters_in(model)
            ):
                continue
            if call.training:
                self._trained.put(model, id(step.history))
            in_both_modes = any(other is model and c.training for c, other in models)
            streak = self._streaks.count((id(model), call.site), not in_both_modes)
            if streak == _IN_A_ROW:
                self._report(step, call, model)
            elif streak == 1:
                self.audit.look_again()

    def _report(self, step: Step, call: Call, model: nn.Module) -> None:
        history = self._switches.histories.get(model)
        layers = [
            layer for layer in structure.modules_of(model) if not getattr(layer, "training", True)
        ]
        dropouts = sum(map(drops, layers))
        norms = sum(map(keeps_statistics, layers))
        if history is None or history.flip is None or history.flip.training:
            return
        flip, latest = history.flip, history.latest
        evaluations = [
            s.first_call for s in (flip, latest) if s.first_call not in (None, (call.site, True))
        ]
        was_training = self._trained.get(model) == id(step.history)
        # With no training before it, only a helper that evaluates can have left the mode behind.
        in_helper = bool(flip.site and call.site and flip.site.code is not call.site.code)
        is_left_over = len(evaluations) == 2 and (was_training or in_helper)
        seen = TrainedInEvalMode(
            step=step.update.step,
            model=find_names().module(model),
            dropouts=dropouts,
            norms=norms,
            called_at=sites.location_of(call.site),
            switched_at=sites.location_of(flip.site),
            evaluated_at=sites.location_of(evaluations[0][0])
            if evaluations and evaluations[0]
            else None,
            by_loading=latest.by_loading,
            deliberate=not (is_left_over or latest.by_loading),
        )
        self.audit.say(judge_training_mode(seen))


@dataclass
class _Suspect:
    seen: ValidatedInTrainMode
    score: Node
    culprit: Node


class ValidationMode(Check):
    rules = ("misuse/train-mode",)

    def __init__(self, audit: AuditContext, switches: Switches) -> None:
        super().__init__(audit)
        self._switches = switches
        self._suspect: _Suspect | None = None
        self._settled: set[tuple[sites.Site | None, bool]] = set()

    def on_new_run(self) -> None:
        self._settled.clear()

    def on_score(self, trace: Trace, score: Score) -> None:
        culprit = score.predicted.node.noisy if score.predicted.node else None
        call = culprit.call if culprit else None
        if not score.node.live:
            self.audit.checked("misuse/train-mode")
        if (
            self._suspect
            or culprit is None
            or call is None
            or score.target is None
            or (call.site, call.grad) in self._settled
        ):
            return
        model = next(iter(modules_in(call.args[:1])), None) if call.training is not None else None
        if model is None or not any(
            map(self.program.parameters.learnt.get, structure.parameters_in(model))
        ):
            return
        history, layer = self._switches.histories.get(model), culprit.module
        is_asked_for = (
            history and history.latest.training and history.latest.first_call == (call.site, False)
        )
        is_layer_on = not call.training and layer is not None and layer.training
        if is_asked_for or is_layer_on or (score.node.live and not call.grad):
            return
        figures = None if call.grad else self._measure(trace, score)
        seen = ValidatedInTrainMode(
            step=self.run.step,
            model="",
            culprit=culprit.maker(),
            culprit_module=None,
            ignores_mode=not call.training,
            called_at=sites.location_of(call.site),
            scored_at=score.node.location,
            measure="loss" if score.is_loss else "accuracy",
            as_run=figures[0] if figures else None,
            in_eval_mode=figures[1] if figures else None,
        )
        self._suspect = _Suspect(seen, score.node, culprit)

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        suspect, self._suspect = self._suspect, None
        feeding = ancestors(trace.backwards)
        trained_on = {node.call for node in feeding if node.call and node.call.training is not None}
        self._settled.update((call.site, True) for call in trained_on if call.grad)
        call = suspect.culprit.call if suspect else None
        if suspect is None or call is None or (call.site, call.grad) in self._settled:
            return
        is_over = trace.backwards if step else self.audit.is_finishing and self.run.backward_passes
        if call.grad and (not is_over or len(self.program.optimizers) > 1):
            return  # Its backward pass may be yet to come.
        self._settled.add((call.site, call.grad))
        is_estimate = any(
            n.name in Ops.SPREAD and n.noisy and n.module_ref is None for n in trace.nodes
        )
        if call in trained_on or is_estimate or self._repeats_input(trace, call):
            return
        models, layer = modules_in(call.args[:1]), suspect.culprit.module
        names = find_names()
        seen = replace(
            suspect.seen,
            model=names.module(models[0]) if models else "the model",
            culprit_module=None if layer is None else names.module(layer),
        )
        self.audit.say(judge_validation_mode(seen))

    def forget_tensors(self) -> None:
        self._suspect = None

    def _repeats_input(self, trace: Trace, call: Call) -> bool:
        """Dropout is sampled on purpose, or the batch is one that was just trained on."""
        tape = self.audit.recorder.tape
        data = {id(ref) for ref in call.inputs[:1]}
        others = (c for c in tape.everything() if c is not call and c.training is not None)
        if any(
            data & set(map(id, other.inputs))
            and (other.grad or (other.site is call.site and other in tape.calls))
            for other in others
        ):
            return True
        copies = [
            given.copy
            for given in trace.model_inputs
            if given.call.site is call.site and not given.place
        ]
        return any(a.shape == b.shape and a.equal(b) for a, b in itertools.pairwise(copies))

    def _measure(self, trace: Trace, score: Score) -> tuple[float, float] | None:
        bench = experiment.Bench(self.audit.replayer, trace, score.node)

        def figure(switch: experiment.Switch) -> float:
            return bench.run(switch=switch)[score.node].figure

        return bench.conduct(
            "the effect of train mode on an evaluation",
            lambda: (figure(experiment.as_it_ran), figure(experiment.as_in_evaluation)),
        )
