"""The same figures come of NumPy's arrays, which Paddle hands over, and of PyTorch's tensors."""

import math

import numpy as np
import pytest
import torch

from firstfault.training import arrays

pytestmark = pytest.mark.parametrize("array", [np.array, torch.tensor])


def test_operand_is_described_by_its_finite_elements(array):
    operand = arrays.operand(array([[0.0, 0.0, 2.0], [math.nan, -math.inf, 3.0]]), 0.0)

    assert (operand.low, operand.high, operand.shape) == (0, 3, (2, 3))
    assert (operand.alike, operand.others) == (2, (2, 3))


def test_ignored_labels_are_left_out(array):
    labels = array([-100, 1, 7, 1])

    facts = arrays.of_index(labels, (2,), -100)

    assert [facts[name] for name in ("value", "low", "high", "distinct")] == [7, 1, 7, 2]
    assert arrays.extent(labels, -100) == (1, 7, 3)
    assert arrays.extent(labels[:1], -100) is None


@pytest.mark.parametrize(
    ("row", "padding", "first"),
    [([0, 1, 2, 3, 4], None, 0), ([1, 2, 3, 4, 5], 1, 2), ([9, 4, 5, 6, 2], None, None)],
)
def test_positions_are_told_from_ids(array, row, padding, first):
    assert arrays.of_index(array([row]), (0, 4), None, padding)["counts_from"] == first


def test_a_single_index_has_figures_too(array):
    assert arrays.of_index(array(5), (), -100)["counted"] == 1
