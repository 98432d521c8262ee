import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from firstfault.findings import Location
from firstfault.observations.common import Maker
from firstfault.observations.nonfinite import (
    BadValue,
    Circumstance,
    NonfiniteFault,
    Operand,
    Operation,
    Source,
    SourceKind,
    StepSummary,
    Trail,
    Training,
)
from firstfault.rules.nonfinite import is_worth_reporting, judge_nonfinite

BIRTH, OPTIMIZER, SET_UP = (Location("train.py", line) for line in (12, 5, 3))


def bad(value=math.inf, dtype="float32"):
    return BadValue(value=value, dtype=dtype, shape=(4, 20), element=(3, 17), count=1)


def operation(kernel, *operands, result=math.inf, dtype="float32", **rest):
    given = tuple(Operand(value=value, dtype=dtype, shape=(4, 20)) for value in operands)
    return Operation(
        op=kernel, kernel=kernel, result=bad(result, dtype), operands=given, location=BIRTH, **rest
    )


def judge(first_op=None, source=None, history=()):
    training = Training(optimizer="SGD", history=tuple(history), created_at=OPTIMIZER)
    trail = Trail(first_op=first_op, source=source)
    return judge_nonfinite(
        NonfiniteFault(step=len(history), trail=trail, noticed_at=None, training=training)
    )


def history(gradient_norms, weight_norms):
    pairs = enumerate(zip(gradient_norms, weight_norms, strict=True))
    return [StepSummary(step=n, gradient_norm=g, weight_norm=w, rate=0.5) for n, (g, w) in pairs]


def test_logarithm_of_zero_names_the_element():
    finding = judge(operation("log", 0.0, result=-math.inf))

    assert (finding.rule, finding.location) == ("nonfinite/forward", BIRTH)
    assert "`log` of 0 gives -inf at element [3, 17]" in finding.cause


def test_overflow_gives_the_value_beside_its_limit():
    finding = judge(operation("mul", 710.0, 100.0, dtype="float16", exact=71000.0))

    assert finding.title == "`mul` overflows float16"
    assert "71000" in finding.cause and "65504" in finding.cause


def test_overflow_after_a_climb_blames_the_optimizer_and_not_the_operation():
    climb = history([10.0**n for n in range(12)], [10.0**n for n in range(12)])

    finding = judge(operation("mul", 1e30, 1e30, exact=1e60), history=climb)

    assert (finding.rule, finding.location) == ("nonfinite/explosion", OPTIMIZER)
    assert finding.related[0].location == BIRTH


@given(st.lists(st.floats(0.1, 50), min_size=2, max_size=30), st.floats(1, 1e6))
def test_steady_gradients_are_never_told_as_an_explosion(norms, growth):
    steady = history(norms, [1 + growth * n for n in range(len(norms))])

    assert judge(operation("exp", 100.0, exact=2.7e43), history=steady).rule == "nonfinite/forward"


def test_unproved_lead_is_not_stated_as_the_cause():
    source = Source(kind=SourceKind.INPUT, name="x", bad=bad(), early_origin=Maker("log", SET_UP))

    finding = judge(source=source)

    assert "may be its source" in finding.cause
    assert finding.op is None and finding.location != SET_UP


@pytest.mark.parametrize(
    ("first_op", "from_model", "matters"),
    [
        (operation("div", 0.0, 0.0, result=math.nan), True, True),
        (operation("div", 0.0, 0.0, result=math.nan), False, False),
        (operation("log10", 0.0, result=-math.inf), True, False),
        (operation("full", circumstance=Circumstance.CONSTANT), True, False),
    ],
    ids=["NaN from a model", "precision of no counts", "perfect PSNR", "initial best score"],
)
def test_value_that_was_only_read_matters_if_a_model_spoiled_it(first_op, from_model, matters):
    assert is_worth_reporting(Trail(first_op=first_op, from_model=from_model)) is matters


@given(
    kernel=st.sampled_from(["log", "div", "pow", "sqrt", "exp", "mm", "acos", "copy", "xlogy"]),
    operands=st.lists(st.floats(), max_size=3),
    result=st.sampled_from([math.nan, math.inf, -math.inf]),
    exact=st.none() | st.floats(),
    backward=st.booleans(),
)
@example(kernel="copy", operands=[], result=math.inf, exact=1e39, backward=False)
def test_any_operands_give_a_whole_finding(kernel, operands, result, exact, backward):
    finding = judge(operation(kernel, *operands, result=result, exact=exact, backward=backward))

    assert kernel in finding.title
    assert finding.fix.text and "None" not in finding.cause
