import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from firstfault.frameworks.torch.base import checksums, device

TYPES = [torch.float32, torch.bfloat16, torch.float64]


def both_kinds(tensor):
    with device.faked():
        on_device = checksums.Checksums([tensor]).numbers()
    return checksums.Checksums([tensor]).numbers(), on_device


@given(size=st.integers(2, 3000) | st.just(70_001), dtype=st.sampled_from(TYPES), data=st.data())
def test_one_bit_two_signs_and_the_order_are_seen(size, dtype, data):
    tensor = (1 + torch.arange(size) % 127).to(dtype)
    place = data.draw(st.integers(0, size - 2))
    nudged, flipped = tensor.clone(), tensor.clone()
    nudged[place] = torch.nextafter(tensor[place], tensor.new_tensor(1e3))
    flipped[place : place + 2] *= -1

    for other in (nudged, flipped, -tensor, tensor.roll(1)):
        assert all(a != b for a, b in zip(both_kinds(tensor), both_kinds(other), strict=True))


@pytest.mark.parametrize("dtype", [*TYPES, torch.bool, torch.complex64])
def test_the_layout_makes_no_difference(dtype):
    tensor = torch.arange(35).view(5, 7).to(dtype)

    assert both_kinds(tensor.t()) == both_kinds(tensor.t().contiguous().flatten())
    assert both_kinds(tensor[:0]) == ([0], [0])
