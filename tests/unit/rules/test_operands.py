import math

from hypothesis import given
from hypothesis import strategies as st

from firstfault.observations.candidates import AddEpsilon, Clamp, DropSamples
from firstfault.observations.nonfinite import BadValue, NonfiniteFault, Operand, Operation, Trail
from firstfault.rules.choosing import for_step

KERNELS = st.sampled_from(["log", "sqrt", "rsqrt", "log10"])


def remedies(kernel, value, high=50.0, result=math.nan, **facts):
    operand = Operand(value=value, dtype="float32", shape=(32,), low=value, high=high, **facts)
    bad = BadValue(value=result, dtype="float32", shape=(32,), element=(3,), count=1)
    first_op = Operation(op=kernel, kernel=kernel, result=bad, operands=(operand,))
    plan = for_step(NonfiniteFault(step=0, trail=Trail(first_op=first_op), noticed_at=None))
    return [remedy for ladder in plan.ladders for remedy in ladder]


@given(KERNELS, st.floats(-1e30, -1), st.booleans())
def test_plainly_negative_operand_is_never_guarded(kernel, value, learned):
    tried = remedies(kernel, value, learned=learned)

    assert not any(isinstance(remedy, Clamp | AddEpsilon) for remedy in tried)


@given(KERNELS, st.floats(1, 1e12), st.floats(1e-9, 1e-6), st.booleans())
def test_rounding_of_a_difference_is_clamped_at_any_scale(kernel, terms, share, learned):
    tried = remedies(kernel, -terms * share, terms=terms, learned=learned)

    assert tried and all(isinstance(remedy, Clamp) for remedy in tried)


def test_zero_among_values_that_reach_down_to_it_gets_an_epsilon():
    for least, most in (0.05, 1.0), (3.0, 100.0):
        tried = remedies("log", 0.0, most, result=-math.inf, raw=0.0, others=(least, most))

        assert isinstance(tried[0], AddEpsilon)
    assert remedies("log", 0.0, result=-math.inf, raw=0.0, others=(20.0, 50.0)) == []


@given(KERNELS, st.integers(-(10**6), -1), st.floats(1, 1e9))
def test_marker_is_dropped_however_large_the_real_values_are(kernel, marker, high):
    tried = remedies(kernel, marker, high, raw=marker, others=(0.5, high))

    assert tried == [DropSamples(marker=marker)]
