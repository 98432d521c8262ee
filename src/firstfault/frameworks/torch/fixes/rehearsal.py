"""Remedies for updates that diverge. One step cannot show them, so train for a while.

The run starts from weights that were still sound, and uses the failing step's batch throughout.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from firstfault.findings import Edit
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.base.structure import parameters_of
from firstfault.frameworks.torch.fixes import numeric, pasting
from firstfault.frameworks.torch.fixes.changes import Address, OptimizerOption, PreparedFix
from firstfault.frameworks.torch.fixes.trials import Trials, read
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.replay import optimizer_copy
from firstfault.frameworks.torch.replay import plan as plans
from firstfault.frameworks.torch.replay.playback import Change
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.observations import candidates
from firstfault.observations.candidates import CandidateFix, Plan, Result, Trial
from firstfault.training.trials import Clock
from firstfault.watched.source_file import SourceFile, Unpastable, literal, name_of

_FEWEST_UPDATES, _MOST_UPDATES = 20, 200
_CLOSURE_UPDATES = 3  # Each is many evaluations.

Group = dict[str, Any]


class _Failed(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def rehearse(replayer: Replayer, update: Update, plan: Plan, trials: Trials, clock: Clock) -> None:
    if not plan.ladders or update.optimizer is None or not update.trusted or replayer.step.scaled:
        return
    known_good, parameters = update.history.known_good, parameters_of(update.optimizer)
    is_search = update.line_search is not None
    if not (
        update.backup if is_search else known_good and len(known_good.weights) == len(parameters)
    ):
        return
    bench = _Bench(replayer, update, clock)
    control = bench.train(_CLOSURE_UPDATES if is_search else _MOST_UPDATES, dict, Change())
    if not control.spoiled or not control.updates:
        return  # This batch alone does not show the fault, so it can prove no cure.
    length = _CLOSURE_UPDATES if is_search else max(_FEWEST_UPDATES, 2 * control.updates)

    def attempt(candidate: CandidateFix) -> Trial | None:
        prepared, change = _prepare(candidate, update), Change()
        if isinstance(
            candidate, candidates.SetOption
        ):  # The rest come too late for weights that soared.
            trials.prepared_fixes[candidate] = prepared
        else:
            change = prepared.change
        result = bench.train(length, lambda group: with_setting(group, candidate), change)
        if result.is_clean and result.first_loss is None:
            return None  # Backward did not start from one number, so no progress can be shown.
        return Trial(
            candidate=candidate,
            summary=prepared.summary,
            edits=prepared.edits,
            result=result,
            from_step=update.step if is_search or known_good is None else known_good.step,
        )

    trials.climb(plan, attempt)


def with_setting(group: Group, candidate: CandidateFix) -> Group:
    if isinstance(candidate, candidates.LowerRate):
        return {**group, "lr": group["lr"] / candidate.divisor}
    return (
        {**group, candidate.name: candidate.value}
        if isinstance(candidate, candidates.SetOption)
        else {**group}
    )


def of_option(update: Update, option: candidates.SetOption) -> PreparedFix:
    history, value = update.history, option.value
    written = f'"{value}"' if isinstance(value, str) else literal(value)
    verb = "raise" if option.name == "eps" else "set"
    edits = pasting.edits_or_none(
        lambda: pasting.of_keyword(
            history.created_at, history.optimizer or "", option.name, lambda present: written
        )
    )
    change = OptimizerOption(Address(update.optimizer), option.name, value)
    return PreparedFix(f"{verb} {history.optimizer}'s `{option.name}` to {written}", change, edits)


class _Bench:
    def __init__(self, replayer: Replayer, update: Update, clock: Clock) -> None:
        self._replayer = replayer
        self._update = update
        self._clock = clock
        self._parameters = parameters_of(update.optimizer)
        self._replay_plan = plans.of_gradients(replayer, self._parameters)

    def train(self, updates: int, settings: Callable[[Group], Group], change: Change) -> Result:
        update, results = self._update, []

        def closure() -> Tensor:
            results.append(self._evaluate(change))
            # A line search may try a point that overflows, and step back from it.
            if results[-1].error or (results[-1].spoiled and not groups[0].get("line_search_fn")):
                raise _Failed(results[-1])
            return torch.tensor(results[-1].loss if results[-1].loss is not None else torch.inf)

        groups = [settings(group) for group in update.optimizer.param_groups]
        with Sandbox() as sandbox, torch.no_grad():
            for parameter in self._parameters:
                sandbox.protect_values(parameter)
                sandbox.protect_gradient(parameter)
            twin = optimizer_copy.copy_of(update.optimizer, groups, self._go_back())
            for done in range(updates):
                try:
                    optimizer_copy.step(self._replayer.recorders.current, twin, closure)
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
        for parameter, weight in zip(
            self._parameters, update.history.known_good.weights, strict=True
        ):
            parameter.data.copy_(weight)
        return {}

    def _evaluate(self, change: Change) -> Result:
        self._clock.before_replay()
        with self._replay_plan.played(None, change) as (replay, sandbox):
            result = read(self._replay_plan, replay, sandbox)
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
        edits = pasting.edits_or_none(lambda: _lower_rate(update, candidate.divisor))
        return PreparedFix(summary, Change(), edits)
    assert isinstance(candidate, candidates.ClipNorm)
    edits = pasting.edits_or_none(lambda: _clip_norm(update, candidate.limit))
    return replace(numeric.norm_clipping(candidate.limit), edits=edits)


def _lower_rate(update: Update, divisor: int) -> Edit:
    optimizer, history = update.optimizer, update.history
    given = optimizer.defaults.get("lr")
    if any(group.get("initial_lr", group["lr"]) != given for group in optimizer.param_groups):
        raise Unpastable  # Something else sets the rate.

    def word(present: str | None) -> str:
        with suppress(ValueError):
            return literal(float((present or str(given)).strip("()")) / divisor)
        return f"({present} / {divisor})"

    return pasting.of_keyword(history.created_at, history.optimizer or "", "lr", word)


def _clip_norm(update: Update, limit: float) -> Edit:
    if update.site is None or update.has_closure:
        raise Unpastable
    source = SourceFile(update.site.span().file)
    node = source.operation(update.site.span(), "step")
    if not isinstance(node, ast.Call) or name_of(node) != "step" or node.args:
        raise Unpastable
    optimizer = source.text(getattr(node.func, "value", node.func))
    trained = f'[p for group in {optimizer}.param_groups for p in group["params"]]'
    line = f"torch.nn.utils.clip_grad_norm_({trained}, {limit})"
    return source.adding("before", source.statement(node), pasting.importing_torch(source, line))
