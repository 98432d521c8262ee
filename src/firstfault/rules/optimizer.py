"""An update that spoiled the weights although its gradients were finite."""

from __future__ import annotations

from dataclasses import asdict, replace

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.nonfinite import SpoiledUpdate
from firstfault.rules import explosion, mechanisms, words
from firstfault.rules.words import number


def judge_update(update: SpoiledUpdate) -> Finding:
    training, bad, repeated = update.training, update.bad, update.repeated
    damage = (
        f"The gradients were finite, but after the update `{update.parameter}` holds "
        f"{number(bad.value)}"
        f"{words.at_element(bad.element)} of {words.tensor(bad.dtype, bad.shape)}"
        + (
            f", and {words.count(update.spoiled - 1, 'other parameter')} went bad too."
            if update.spoiled > 1
            else "."
        )
    )
    name, autocast = update.dialect.eps, update.dialect.autocast
    loses_eps = bool(update.eps) and update.eps_as_stored == 0
    if not loses_eps and (story := explosion.divergence_story(training)):
        return replace(
            explosion.divergence_finding(training, f"{story} {damage}", None), step=update.step
        )
    mechanism = mechanisms.explain(replace(repeated, op=repeated.kernel)) if repeated else None
    numbers = {"gradient": update.gradient, **update.state}
    there = ", ".join(
        f"{name} is {number(value)}" for name, value in numbers.items() if value is not None
    )
    title = f"{training.optimizer} writes {number(bad.value)} into `{update.parameter}`"
    eps, fix = (
        None,
        mechanism.fix if mechanism else "Check the optimizer's settings and its loaded state.",
    )
    if loses_eps:
        title = f"{training.optimizer}'s {name} is 0 in {bad.dtype}, and the update divides by zero"
        eps = (
            f"{name} = {number(update.eps)} rounds to 0 in {bad.dtype}, so it does not keep the "
            "divisor above 0."
        )
        fix = (
            f"Keep trained parameters in float32 and use {autocast}, or raise {name} to 1e-4 so "
            f"that it survives {bad.dtype}."
        )
    elif update.eps == 0:
        eps, fix = f"{name} is 0.", f"Use a positive {name}, such as 1e-8."
    rate = training.history[-1].rate if training.history else None
    if rate is not None and not abs(rate) < words.LARGEST.get(bad.dtype, 0):
        eps, fix = (
            f"The learning rate is {number(rate)}.",
            "Check how the learning rate is computed.",
        )
    location = (repeated.location if repeated else None) or training.update_at
    return Finding(
        rule="nonfinite/optimizer",
        severity=Severity.ERROR,
        title=title,
        cause=words.sentences(
            damage,
            f"At that element, {there}." if there else None,
            eps,
            f"Repeating the update on a copy fails too: {mechanism.headline}."
            if mechanism
            else "Repeating the update on a copy did not show the operation."
            if update.was_repeated
            else None,
        ),
        op=repeated.kernel if repeated else None,
        module=update.parameter.rpartition(".")[0] or None,
        step=update.step,
        location=location,
        label="this spoils the weights",
        related=words.related(
            location,
            [
                (training.created_at, "the optimizer is set up here"),
                (
                    update.cast.location if update.cast else None,
                    f"the parameter becomes {bad.dtype} here",
                ),
                (training.update_at, "the update is made here"),
            ],
        ),
        fix=Fix(fix),
        reproduced=(repeated is not None) if update.was_repeated else None,
        evidence={
            "parameter": update.parameter,
            "value": asdict(bad),
            "eps": update.eps,
            "state": dict(update.state),
        },
    )
