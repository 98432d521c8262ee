"""The remedies that people keep in their programs."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import firstfault


def test_error_clipping_bounds_the_gradient_of_the_output_until_it_is_removed():
    layer, x = nn.Identity(), torch.ones(3, requires_grad=True)
    weights = torch.tensor([-9.0, 0.25, math.inf])

    handle = firstfault.clip_error(layer, 0.5)
    (clipped,) = torch.autograd.grad(layer(x * 1), x, weights)
    handle.remove()

    assert clipped.tolist() == [-0.5, 0.25, 0.5]
    assert torch.autograd.grad(layer(x * 1), x, weights)[0].equal(weights)


@given(
    kind=st.sampled_from([nn.RNN, nn.GRU, nn.LSTM]),
    steps=st.integers(1, 30),
    layers=st.integers(1, 2),
    batch_first=st.booleans(),
    batch=st.sampled_from([(), (3,)]),
)
def test_loose_clipping_changes_no_result_of_a_recurrent_layer(
    kind, steps, layers, batch_first, batch
):
    torch.manual_seed(0)
    layer = kind(2, 4, layers, batch_first=batch_first).double()
    clipped = copy.deepcopy(layer)
    firstfault.clip_error(clipped, 1e9)
    clipped = pickle.loads(pickle.dumps(clipped))
    x = torch.randn(*((*batch, steps) if batch_first else (steps, *batch)), 2).double()

    results = [module(x) for module in (layer, clipped)]
    for output, _ in results:
        output.square().sum().backward()

    torch.testing.assert_close(*results)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, clipped)))


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(2, 2)
        self.norm = nn.BatchNorm1d(2)
        nn.init.eye_(self.scale.weight)

    def forward(self, x):
        self.norm(x)
        return {"length": (self.scale(x) @ x.T).diagonal().sqrt()}


@pytest.mark.parametrize("autocast", [False, True])
def test_module_in_float32_survives_an_overflow_inside_it(autocast):
    model = Energy() if autocast else Energy().half()
    x = torch.tensor([[300.0, 400.0], [301.0, 400.0]], dtype=model.scale.weight.dtype)
    parameters = list(model.parameters())

    with torch.autocast("cpu", torch.float16, enabled=autocast):
        before = model(x)["length"]
        firstfault.run_in_float32(model)
        after = model(x)["length"]
        assert torch.is_autocast_enabled("cpu") == autocast
    after.sum().backward()

    assert before.isinf().all()
    assert (after.dtype, after[0].item()) == (x.dtype, pytest.approx(500, abs=2))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.scale.weight.grad.isfinite().all()
    assert model.norm.running_mean[1].item() == pytest.approx(0.19 * 400, abs=0.1)


def test_module_that_raises_gets_its_own_parameters_back():
    layer = nn.Linear(2, 2).half()
    firstfault.run_in_float32(layer)

    with pytest.raises(RuntimeError, match="shapes"):
        layer(torch.ones(1, 3).half())

    assert (type(layer.weight), layer.weight.dtype) == (nn.Parameter, torch.float16)


def test_bad_samples_are_dropped_from_every_tensor_of_the_batch():
    x = torch.tensor([[1.0, math.nan], [2.0, 3.0], [9e5, 1.0], [4.0, 5.0]])
    batch = {"x": x, "pair": (torch.arange(4), torch.tensor([0, 0, 0, -math.inf])), "name": "a"}

    assert firstfault.drop_bad_samples(batch)["pair"][0].tolist() == [1, 2]
    assert firstfault.drop_bad_samples(batch, limit=100)["x"].tolist() == [[2.0, 3.0]]
    assert len(batch["x"]) == 4


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: firstfault.clip_error(nn.Identity(), 0), "threshold must be a number above 0"),
        (lambda: firstfault.clip_error(nn.Identity(), math.nan), "not nan"),
        (lambda: firstfault.run_in_float32(torch.ones(1)), "expected a torch.nn.Module"),
        (lambda: firstfault.drop_bad_samples([torch.ones(2), torch.ones(3)]), "of 2 and of 3"),
        (lambda: firstfault.drop_bad_samples("text"), "expected a tensor"),
    ],
)
def test_bad_argument_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
