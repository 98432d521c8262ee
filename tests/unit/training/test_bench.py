"""The bench, on a step that is plain Python: the sum of `1 / x` over some zeros."""

import math

import pytest

from firstfault.observations.candidates import AddEpsilon, Clamp, Plan, Result
from firstfault.observations.dialect import TORCH
from firstfault.observations.nonfinite import BadValue, Operation
from firstfault.training.bench import Bench
from firstfault.training.rewrites import Expression, Rewrite
from firstfault.training.trials import MOST_WORK, CannotTry
from firstfault.watched.sites import Span

INFINITY = BadValue(value=math.inf, dtype="float32", shape=(), element=(), count=1)
DIVISION = Operation(op="div", kernel="div", result=INFINITY)
EPSILONS = Plan(((AddEpsilon(1, 1e-30), AddEpsilon(1, 0.5), AddEpsilon(1, 1)),))


def divide(a, b):
    return a / b if b else math.inf


class Division(Expression):
    dialect = TORCH

    def __init__(self, line, divisor=0.0):
        super().__init__(Span("step.py", line, line, 0, 5), "div")
        self.operands = [1.0, divisor]

    def operand(self, key):
        return self.operands[key]

    def is_count(self, operand):
        return False

    def rewritten(self, summary, **changes):
        return self.as_fix(summary, [Rewrite(self.span, self.op, **changes)], ())

    def value(self, rewrites):
        own = next((r for r in rewrites if r.span == self.span), Rewrite(self.span, self.op))
        return own.evaluate(divide, self.operands, {}, False)


class Sum(Bench):
    def __init__(self, *places, work=0):
        super().__init__(None, DIVISION, places[0], work)
        self.places = places

    def fails_as_it_is(self):
        return not self.result([]).is_clean

    def prepared(self, candidate):
        return self.rewritten(candidate)

    def together(self, changes):
        return [rewrite for change in changes for rewrite in change]

    def result(self, change):
        self.before_replay()
        loss = sum(place.value(change) for place in self.places)
        return Result(loss=loss) if math.isfinite(loss) else Result(spoiled="loss")

    def healthy_values(self, change):
        return [Division(1, divisor=4.5).value(change)]

    def distance(self, before, after):
        return abs(after - before) / before

    def origin_with(self, change):
        return DIVISION, next(p for p in self.places if p.value(change) == math.inf)


def test_climbs_until_a_fix_works_and_measures_its_change_to_a_healthy_batch():
    bench = Sum(Division(1))

    bench.run(EPSILONS)

    assert [trial.result.loss for trial in bench.done] == pytest.approx([1e30, 2])
    assert bench.fix.summary.startswith("add an epsilon of 0.5 to the divisor")
    assert bench.done[-1].change == pytest.approx(0.1)


def test_nothing_is_tried_unless_the_control_fails():
    bench = Sum(Division(1, divisor=2.0))

    bench.run(EPSILONS)

    assert (bench.done, bench.fix) == ([], None)


@pytest.mark.parametrize(("places", "works"), [(2, True), (4, True), (5, False)])
def test_the_same_guard_goes_to_each_place_that_needs_it(places, works):
    bench = Sum(*map(Division, range(1, places + 1)))

    bench.run(EPSILONS)

    assert bool(bench.fix) == works
    assert all(f"in {min(places, 4)} places" in trial.summary for trial in bench.done)


def test_the_size_of_the_step_decides_how_many_fixes_are_tried():
    bench = Sum(Division(1), work=0.4 * MOST_WORK)

    with pytest.raises(CannotTry, match="too large"):
        bench.run(EPSILONS)

    assert [trial.candidate.epsilon for trial in bench.done] == [1e-30]


@pytest.mark.parametrize(
    ("divisor", "candidate", "value"),
    [
        (0, AddEpsilon(1, 1e-8), 1),  # A count is clamped, which leaves other counts as they are.
        (0.0, Clamp(1, low=0.25, high=2), 4),
        (8.0, Clamp(1, low=0.25, high=2), 0.5),
        (-math.inf, Clamp(1, low=-4), -0.25),
    ],
)
def test_templates_for_plain_numbers(divisor, candidate, value):
    division = Division(1, divisor)

    assert division.value(division.fixed_by(candidate).change) == value
