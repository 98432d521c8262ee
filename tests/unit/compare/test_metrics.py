"""The arithmetic that every verdict rests on."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from firstfault.compare import metrics
from firstfault.compare.job import smallest

SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=4)
ANY = arrays.arrays(np.float32, SHAPES)
NORMAL = arrays.arrays(np.float32, st.integers(1, 40), elements=st.floats(2**-10, 2**14, width=32))


@given(ANY)
def test_tensor_equals_itself_whatever_it_holds(tensor):
    assert metrics.difference(tensor, tensor.copy()).error == 0


@given(NORMAL)
def test_one_rounding_stays_under_the_floor(tensor):
    assert metrics.difference(tensor, tensor.astype(np.float16)).error <= metrics.roundoff(
        "float16"
    )


@given(NORMAL, st.floats(1.01, 100))
def test_scaling_gives_its_error_and_is_recognised(tensor, factor):
    scaled = tensor.astype(np.float64) * factor

    assert metrics.difference(tensor, scaled).error == pytest.approx(factor - 1)
    assert metrics.error(tensor, scaled) == pytest.approx(factor - 1)
    if tensor.size > 1:
        assert metrics.scale_between(tensor, scaled, 1e-9) == pytest.approx(factor)


@given(st.integers(0, 39_999), st.sampled_from([math.nan, math.inf, -math.inf, 7.0]))
def test_one_wrong_element_is_placed(place, value):
    reference = np.ones((200, 200), np.float32)
    candidate = reference.copy()
    candidate.flat[place] = value

    found = metrics.difference(reference, candidate)

    assert found.where == divmod(place, 200)
    assert (found.nans, found.infinities) == (math.isnan(value), math.isinf(value))


@pytest.mark.parametrize(
    ("expected", "got", "infinities"),
    [(math.inf, -math.inf, 1), (-1e5, -math.inf, 1), (-1e9, -math.inf, 0), (-3e38, -65504, 0)],
)
def test_masks_agree_and_other_infinities_do_not(expected, got, infinities):
    found = metrics.difference(np.array([1, expected]), np.array([1.5, got]))

    assert (found.infinities, found.nmse) == (infinities, 0.25)


@given(st.sets(st.integers(0, 29), min_size=1, max_size=6))
def test_search_keeps_exactly_what_is_needed(needed):
    assert smallest(range(30), lambda kept: needed <= set(kept)) == sorted(needed)
