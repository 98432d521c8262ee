"""Judgements that only Paddle's observations reach."""

import pytest

from firstfault.observations.candidates import ClipError, Plan, Result, Trial
from firstfault.observations.ineffective import MultipliedRate
from firstfault.rules import proof
from firstfault.rules.ineffective.schedules import judge_multiplied
from firstfault.training.trials import climb


@pytest.mark.parametrize(
    ("base", "factor", "largest", "is_mistake"),
    [
        (1e-3, 1e-4, 1.0, True),
        (0.1, 0.01, 0.05, True),  # Every group is slowed down.
        (0.1, 0.01, 1.0, False),  # A backbone at a hundredth of the head's rate.
        (1.0, 1e-4, 1e-3, False),  # The factors are meant as the rates.
        (1e-3, 0.65**14, 1.0, False),  # A decay by depth.
    ],
)
def test_factor_is_taken_for_a_rate_only_if_it_looks_like_one(base, factor, largest, is_mistake):
    seen = MultipliedRate(
        step=1,
        group=0,
        factor=factor,
        largest_factor=largest,
        base=base,
        set_at=None,
        created_at=None,
    )

    assert (judge_multiplied(seen) is not None) == is_mistake


@pytest.mark.parametrize(
    ("healthy_error", "tried", "cure"),
    [(0.5, [1], 1), (50, [1, 10, 100], 100), (1e9, [1, 10, 100, 1000, 10_000], None)],
)
def test_error_clipping_is_loosened_while_it_changes_a_healthy_batch(healthy_error, tried, cure):
    def attempt(candidate):
        change = 0.9 if candidate.threshold < healthy_error else 0.0
        return Trial(candidate=candidate, summary="", edits=(), result=Result(), change=change)

    trials = list(climb(Plan(((ClipError(1), ClipError(0.1)),)), attempt))

    chosen = proof.best(trials)
    assert [trial.candidate.threshold for trial in trials] == tried
    assert (chosen and chosen.candidate.threshold) == cure
