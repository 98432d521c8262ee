"""Fixes for updates that diverge. One step cannot show them, so train for a while.

The run starts from weights that were still sound, and uses the failing step's batch throughout.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from firstfault.findings import Edit
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.base.structure import parameters_of
from firstfault.frameworks.torch.fixes import pasting
from firstfault.frameworks.torch.fixes.changes import Address, ClipGradientNorm, OptimizerOption
from firstfault.frameworks.torch.fixes.trials import tried
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.replay import optimizer_copy
from firstfault.frameworks.torch.replay import plan as plans
from firstfault.frameworks.torch.replay.playback import Change
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.observations import candidates
from firstfault.observations.candidates import CandidateFix, Plan, Result, Trial
from firstfault.training.pasting import call_at, edits_or_none
from firstfault.training.trials import PreparedFix, Trials
from firstfault.watched.source_file import Unpastable, literal

_FEWEST_UPDATES = 20  # Twice as many as the control survived, but enough to show progress.
_MOST_UPDATES = 200  # For the control. A cap on time: a divergence that is slower gets no trial.
_CLOSURE_UPDATES = 3  # Each is many evaluations.

Group = dict[str, Any]


class _Failed(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def rehearse(replayer: Replayer, update: Update, plan: Plan, trials: Trials) -> None:
    if not plan.ladders or update.optimizer is None or not update.trusted or replayer.step.scaled:
        return
    known_good = update.history.known_good
    is_search = update.line_search is not None
    is_whole = known_good and len(known_good.weights) == len(parameters_of(update.optimizer))
    if not (update.backup if is_search else is_whole):
        return
    training = _Training(replayer, update, trials)
    control = training.train(_CLOSURE_UPDATES if is_search else _MOST_UPDATES, None, Change())
    if not control.spoiled or not control.updates:
        return  # This batch alone does not show the fault, so it can prove no fix.
    length = _CLOSURE_UPDATES if is_search else max(_FEWEST_UPDATES, 2 * control.updates)
    start = update.step if is_search or known_good is None else known_good.step

    def attempt(candidate: CandidateFix) -> Trial | None:
        fix = _prepare(candidate, update)
        is_option = isinstance(candidate, candidates.SetOption)
        if is_option:  # The rest come too late to repair weights that soared.
            trials.prepared_fixes[candidate] = fix
        result = training.train(length, candidate, Change() if is_option else fix.change)
        if result.is_clean and result.first_loss is None:
            return None  # Backward did not start from one number, so no progress can be shown.
        return fix.trial(candidate, result, from_step=start)

    trials.climb(plan, attempt)


def with_setting(group: Group, candidate: CandidateFix | None) -> Group:
    match candidate:
        case candidates.LowerRate(divisor):
            return {**group, "lr": group["lr"] / divisor}
        case candidates.SetOption(name, value):
            return {**group, name: value}
    return {**group}


def of_option(update: Update, option: candidates.SetOption) -> PreparedFix:
    name = option.name
    value = option.value
    written = f'"{value}"' if isinstance(value, str) else literal(value)
    verb = "raise" if name == "eps" else "set"
    summary = f"{verb} {update.history.optimizer}'s `{name}` to {written}"
    edits = edits_or_none(_of_keyword, update, name, lambda present: written)
    return PreparedFix(summary, OptimizerOption(Address(update.optimizer), name, value), edits)


class _Training:
    """Of a copy of the optimizer. The program's weights are put back after each run."""

    def __init__(self, replayer: Replayer, update: Update, trials: Trials) -> None:
        self._replayer = replayer
        self._update = update
        self._trials = trials
        self._parameters = parameters_of(update.optimizer)
        self._plan = plans.of_gradients(replayer, self._parameters)

    def train(self, updates: int, setting: CandidateFix | None, change: Change) -> Result:
        update, results = self._update, []

        def closure() -> Tensor:
            results.append(self._evaluate(change))
            # A line search may try a point that overflows, and step back from it.
            if results[-1].error or (results[-1].spoiled and not groups[0].get("line_search_fn")):
                raise _Failed(results[-1])
            return torch.tensor(results[-1].loss if results[-1].loss is not None else torch.inf)

        groups = [with_setting(group, setting) for group in update.optimizer.param_groups]
        with Sandbox() as sandbox, torch.no_grad():
            for parameter in self._parameters:
                sandbox.protect_values(parameter)
                sandbox.protect_gradient(parameter)
            copy = optimizer_copy.copy_of(update.optimizer, groups, self._go_back())
            for done in range(updates):
                try:
                    optimizer_copy.step(self._replayer.recorders.current, copy, closure)
                except _Failed as failure:
                    return replace(failure.result, updates=done + (len(results) > 1 > done))
                if any(map(values.kinds_in, self._parameters)):
                    return Result(spoiled="weights", updates=done + 1)
            last = self._evaluate(change)
        return replace(last, first_loss=results[0].loss, updates=updates, gradient_norm=None)

    def _go_back(self) -> dict[Tensor, Any]:
        """Load the sound weights, and return the optimizer's state to go with them."""
        update = self._update
        if update.backup and update.line_search is not None:
            update.backup.restore_weights()
            return update.backup.optimizer_state()
        assert update.history.known_good
        weights = update.history.known_good.weights
        for parameter, weight in zip(self._parameters, weights, strict=True):
            parameter.data.copy_(weight)
        return {}

    def _evaluate(self, change: Change) -> Result:
        with tried(self._trials, self._plan, change) as (result, _, _):
            gradients = [parameter.grad for parameter in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return result


def _prepare(candidate: CandidateFix, update: Update) -> PreparedFix:
    if isinstance(candidate, candidates.SetOption):
        return of_option(update, candidate)
    if isinstance(candidate, candidates.LowerRate):
        rate = max(float(group["lr"]) for group in update.optimizer.param_groups)
        summary = f"lower the learning rate from {rate:.3g} to {rate / candidate.divisor:.3g}"
        return PreparedFix(summary, Change(), edits_or_none(_lower_rate, update, candidate.divisor))
    assert isinstance(candidate, candidates.ClipNorm)
    edits = edits_or_none(_clip_norm, update, candidate.limit)
    return PreparedFix(candidate.summary, ClipGradientNorm(candidate.limit), edits, lasts=False)


def _lower_rate(update: Update, divisor: int) -> Edit:
    given = update.optimizer.defaults.get("lr")
    if any(
        group.get("initial_lr", group["lr"]) != given for group in update.optimizer.param_groups
    ):
        raise Unpastable  # Something else sets the rate.

    def word(present: str | None) -> str:
        with suppress(ValueError):
            return literal(float((present or str(given)).strip("()")) / divisor)
        return f"({present} / {divisor})"

    return _of_keyword(update, "lr", word)


def _of_keyword(update: Update, name: str, word: Callable[[str | None], str]) -> Edit:
    """Change one argument of the optimizer. `word` gets its present source, or None."""
    source, node = call_at(update.history.created_at, update.history.optimizer or "")
    present = next((k.value for k in node.keywords if k.arg == name), None)
    if present is None and (len(node.args) > 1 or any(k.arg is None for k in node.keywords)):
        raise Unpastable  # It may be given by position, or in a mapping.
    text = word(None if present is None else source.atom(present))
    return source.replacing([source.keyword_change(node, name, text)])


def _clip_norm(update: Update, limit: float) -> Edit:
    source, node = call_at(update.site, "step")
    if update.has_closure or node.args:
        raise Unpastable
    optimizer = source.text(getattr(node.func, "value", node.func))
    trained = f'[p for group in {optimizer}.param_groups for p in group["params"]]'
    line = f"torch.nn.utils.clip_grad_norm_({trained}, {limit})"
    return source.adding("before", source.statement(node), pasting.importing_torch(source, line))
