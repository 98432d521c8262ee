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
from firstfault.frameworks.torch import scene as scenes
from firstfault.frameworks.torch import twins, values
from firstfault.frameworks.torch.cure import numeric, pasting
from firstfault.frameworks.torch.cure.changes import Address, OptimizerOption, Treatment
from firstfault.frameworks.torch.cure.trials import Trials, read
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.replay import Change
from firstfault.frameworks.torch.sandbox import Sandbox
from firstfault.observations import remedy as remedies
from firstfault.observations.remedy import Plan, Remedy, Result, Trial
from firstfault.watched.source_file import SourceFile, Unpastable, literal, name_of
from firstfault.watched.trials import Clock

_FEWEST_UPDATES, _MOST_UPDATES = 20, 200
_CLOSURE_UPDATES = 3  # Each is many evaluations.

Group = dict[str, Any]


class _Failed(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def rehearse(recorder: Recorder, update: Update, plan: Plan, trials: Trials, clock: Clock) -> None:
    if not plan.ladders or update.optimizer is None or not update.trusted or recorder.scaled:
        return
    calm, parameters = update.ledger.calm, parameters_of(update.optimizer)
    is_search = update.line_search is not None
    if not (update.backup if is_search else calm and len(calm.weights) == len(parameters)):
        return
    bench = _Bench(recorder, update, clock)
    control = bench.train(_CLOSURE_UPDATES if is_search else _MOST_UPDATES, dict, Change())
    if not control.spoiled or not control.updates:
        return  # This batch alone does not show the fault, so it can prove no cure.
    length = _CLOSURE_UPDATES if is_search else max(_FEWEST_UPDATES, 2 * control.updates)

    def attempt(remedy: Remedy) -> Trial | None:
        treatment, change = _treatment(remedy, update), Change()
        if isinstance(
            remedy, remedies.SetOption
        ):  # The rest come too late for weights that soared.
            trials.treatments[remedy] = treatment
        else:
            change = treatment.change
        result = bench.train(length, lambda group: with_setting(group, remedy), change)
        if result.is_clean and result.first_loss is None:
            return None  # Backward did not start from one number, so no progress can be shown.
        return Trial(
            remedy=remedy,
            summary=treatment.summary,
            edits=treatment.edits,
            result=result,
            from_step=update.step if is_search or calm is None else calm.step,
        )

    trials.climb(plan, attempt)


def with_setting(group: Group, remedy: Remedy) -> Group:
    if isinstance(remedy, remedies.LowerRate):
        return {**group, "lr": group["lr"] / remedy.divisor}
    return (
        {**group, remedy.name: remedy.value}
        if isinstance(remedy, remedies.SetOption)
        else {**group}
    )


def of_option(update: Update, option: remedies.SetOption) -> Treatment:
    ledger, value = update.ledger, option.value
    written = f'"{value}"' if isinstance(value, str) else literal(value)
    verb = "raise" if option.name == "eps" else "set"
    edits = pasting.edits_or_none(
        lambda: pasting.of_keyword(
            ledger.created_at, ledger.optimizer or "", option.name, lambda present: written
        )
    )
    change = OptimizerOption(Address(update.optimizer), option.name, value)
    return Treatment(f"{verb} {ledger.optimizer}'s `{option.name}` to {written}", change, edits)


class _Bench:
    def __init__(self, recorder: Recorder, update: Update, clock: Clock) -> None:
        self._recorder = recorder
        self._update = update
        self._clock = clock
        self._parameters = parameters_of(update.optimizer)
        self._scene = scenes.of_gradients(recorder, self._parameters)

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
            twin = twins.twin_of(update.optimizer, groups, self._go_back())
            for done in range(updates):
                try:
                    twins.step(self._recorder, twin, closure)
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
        assert update.ledger.calm
        for parameter, weight in zip(self._parameters, update.ledger.calm.weights, strict=True):
            parameter.data.copy_(weight)
        return {}

    def _evaluate(self, change: Change) -> Result:
        self._clock.before_replay()
        with self._scene.played(None, change) as (replay, sandbox):
            result = read(self._scene, replay, sandbox)
            gradients = [parameter.grad for parameter in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return result


def _treatment(remedy: Remedy, update: Update) -> Treatment:
    if isinstance(remedy, remedies.SetOption):
        return of_option(update, remedy)
    if isinstance(remedy, remedies.LowerRate):
        rate = max(float(group["lr"]) for group in update.optimizer.param_groups)
        summary = f"lower the learning rate from {rate:.3g} to {rate / remedy.divisor:.3g}"
        edits = pasting.edits_or_none(lambda: _lower_rate(update, remedy.divisor))
        return Treatment(summary, Change(), edits)
    assert isinstance(remedy, remedies.ClipNorm)
    edits = pasting.edits_or_none(lambda: _clip_norm(update, remedy.limit))
    return replace(numeric.norm_clipping(remedy.limit), edits=edits)


def _lower_rate(update: Update, divisor: int) -> Edit:
    optimizer, ledger = update.optimizer, update.ledger
    given = optimizer.defaults.get("lr")
    if any(group.get("initial_lr", group["lr"]) != given for group in optimizer.param_groups):
        raise Unpastable  # Something else sets the rate.

    def word(present: str | None) -> str:
        with suppress(ValueError):
            return literal(float((present or str(given)).strip("()")) / divisor)
        return f"({present} / {divisor})"

    return pasting.of_keyword(ledger.created_at, ledger.optimizer or "", "lr", word)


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
