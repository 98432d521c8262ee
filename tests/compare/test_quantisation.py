"""Quantised models, by PyTorch, by ONNX Runtime and by hand."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime import quantization as ort
from support.comparing import assert_silent, the_fault
from torch import nn
from torch.ao import quantization as ao

from firstfault.compare.quantisation import grids

pytestmark = pytest.mark.filterwarnings("ignore")


def network(mistake=None):
    """All three compute the same: what one layer scales up, the next scales down."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    ).eval()
    x = torch.randn(16, 32)
    with torch.no_grad():
        if mistake == "channel":  # A unit that is never active, with large weights.
            model[2].weight[5] = -100 * model[2].weight[5].abs()
        if mistake == "outlier":
            x[:, 7] *= 100
            model[0].weight[:, 7] /= 100
    return model, (x,)


def pasted(finding, model):
    line = next(line for line in finding.fix.text.splitlines() if line.startswith("    "))
    return eval(line.strip(), {**vars(ao), "nn": nn, "model": model})


def test_ordinary_int8_is_silent_and_a_tolerance_names_the_layers_to_leave_out():
    assert "3 quantised layers (int8 weights" in assert_silent(network(), "int8")["summary"]

    finding = the_fault(network(), "int8", tolerance=0.008)

    assert finding.fix.verified and "The layer is sound" in finding.cause


@pytest.mark.parametrize(
    ("mistake", "module", "words", "advice"),
    [
        ("channel", "2", "output channel 5 of its weight", "a scale of its own"),
        ("outlier", "0", "channel 7 of its input is an outlier", "Leave `0` out"),
    ],
)
def test_layer_and_channel_are_named_and_the_line_to_paste_cures(mistake, module, words, advice):
    model, inputs = network(mistake)

    finding = the_fault((model, inputs), "int8")

    assert (finding.rule, finding.module) == ("divergence/quantisation", module)
    assert words in finding.title and advice in finding.fix.text and finding.fix.verified
    assert_silent((model, inputs), pasted(finding, model))


def test_outlier_that_does_not_reach_the_output_is_silent():
    model, inputs = network("channel")
    model[4].bias.data += 10

    assert_silent((model, inputs), "int8")


def test_lone_output_that_is_near_zero_by_chance_is_silent():
    model, (x,) = network()
    model[4] = nn.Linear(32, 1)
    model[4].bias.data -= model(x[:1]).item() - 1e-5

    assert assert_silent((model, (x[:1],)), "int8")["inputs"][0]["error"] > 1


def test_fault_beside_the_quantisation_is_not_blamed_on_it():
    model, inputs = network()
    port = ao.quantize_dynamic(model)
    port[1] = nn.Tanh()

    finding = the_fault((model, inputs), port)

    assert (finding.rule, finding.op) == ("divergence/operation", "tanh")


def convolutions(spread=1.0):
    torch.manual_seed(0)
    first, norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
    model = nn.Sequential(first, norm, nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
    norm.weight.data.uniform_(0.5, 2)
    norm.running_var[2] /= spread**2
    norm.bias.data[2] = -3 * spread
    return model, (torch.randn(4, 3, 10, 10),)


def statically(model, *arguments):
    return calibrated(ao.fuse_modules(model, ["0", "1", "2"]), *arguments)


def calibrated(model, data, config=ao.default_qconfig):
    wrapped = ao.QuantWrapper(model).eval()
    wrapped.qconfig = config
    ao.prepare(wrapped, inplace=True)(data)
    return ao.convert(wrapped)


def test_static_model_is_silent_unless_it_was_calibrated_on_other_data():
    model, (x,) = convolutions()

    finding = the_fault((model, (x,)), statically(model, x / 10))

    assert finding.module == "module.0" and finding.title.endswith("its input is clipped")
    assert finding.fix.verified and finding.fix.text.startswith("Calibrate")
    assert "too wide" in the_fault((model, (x,)), statically(model, x * 30)).title
    assert_silent((model, (x,)), statically(model, x))


def test_channel_that_a_folded_batch_norm_stretches_is_named():
    model, (x,) = convolutions(spread=100)

    finding = the_fault((model, (x,)), statically(model, x))

    assert "output channel 2 of its weight" in finding.title and finding.fix.verified
    assert_silent((model, (x,)), statically(model, x, ao.default_per_channel_qconfig))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(32), nn.Linear(32, 32)
        self.sum = torch.ao.nn.quantized.FloatFunctional()

    def forward(self, x):
        return self.sum.add(x, self.layer(self.norm(x)))


def test_outlier_in_a_residual_stream_is_blamed_on_the_layer_that_makes_it():
    model, (x,) = network()
    model = nn.Sequential(model[0], Residual(), Residual(), model[4]).eval()
    model[1].layer.bias.data[9], model[3].weight.data[:, 9] = 120, 0

    finding = the_fault((model, (x,)), calibrated(copy.deepcopy(model), x))

    assert finding.module == "module.1.layer" and "channel 9 of its output" in finding.title


def rounded(weight, bits, group):
    groups = weight.reshape(-1, group or weight.numel())
    scale = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (groups / scale).round(), scale


class Packed(nn.Module):
    def __init__(self, layer, bits, group):
        super().__init__()
        whole, self.scale = rounded(layer.weight.data, bits, group)
        self.whole, self.shape, self.bias = whole.to(torch.int8), layer.weight.shape, layer.bias

    def forward(self, x):
        return nn.functional.linear(x, (self.whole * self.scale).view(self.shape), self.bias)


def by_hand(model, bits, group, *, as_floats):
    other = copy.deepcopy(model)
    for n in (0, 2, 4):
        if as_floats:
            other[n].weight.data = torch.mul(*rounded(other[n].weight.data, bits, group)).view(
                -1, 32
            )
        else:
            other[n] = Packed(other[n], bits, group)
    return other


@pytest.mark.parametrize("as_floats", [False, True])
def test_weights_rounded_by_hand_are_judged_by_their_bits(as_floats):
    model, inputs = network("channel")

    healthy = assert_silent((model, inputs), by_hand(model, 4, 32, as_floats=as_floats))
    finding = the_fault((model, inputs), by_hand(model, 8, None, as_floats=as_floats))

    assert "int4 weights" in healthy["summary"]
    assert "output channel 5" in finding.title and "scale of its own" in finding.fix.text


def test_wrong_scale_is_not_called_rounding():
    model, inputs = network()
    port = by_hand(model, 8, 32, as_floats=False)
    port[2].scale = port[2].scale * 2

    finding = the_fault((model, inputs), port)

    assert finding.module == "2" and "no rounding of the reference's" in finding.title


@settings(max_examples=20)
@given(
    bits=st.sampled_from([3, 4, 8]), group=st.sampled_from([None, 32, 64]), seed=st.integers(0, 99)
)
def test_bits_are_read_from_rounded_floats_and_from_no_others(bits, group, seed):
    weight = torch.randn(16, 64, generator=torch.Generator().manual_seed(seed))
    on_grid = torch.mul(*rounded(weight, bits, group)).view(weight.shape)

    assert grids.bits_of_floats(weight.numpy(), on_grid.numpy()) == bits
    for other in (weight.bfloat16().float(), weight * (weight > 0), on_grid.flip(0)):
        assert grids.bits_of_floats(weight.numpy(), other.numpy()) is None


def exported(folder, model, inputs):
    torch.onnx.export(model, inputs, folder / "m.onnx", dynamo=False, input_names=["x"])
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("mistake", "node", "words"),
    [("channel", "/2/Gemm", "output channel 5"), ("outlier", "/0/Gemm", "channel 7 of its input")],
)
def test_onnx_layer_is_named_and_the_option_to_pass_cures(mistake, node, words, tmp_path):
    model, inputs = network(mistake)
    path, fixed = exported(tmp_path, model, inputs), tmp_path / "fixed.onnx"

    finding = the_fault(path, "int8", inputs=[inputs])

    assert finding.evidence["node"] == node and words in finding.title
    ort.quantize_dynamic(path, fixed)
    assert the_fault((model, inputs), fixed).title == finding.title
    ort.quantize_dynamic(path, fixed, **eval(f"dict({finding.fix.text.splitlines()[1]})"))
    assert_silent(path, fixed, inputs=[inputs])


def test_onnx_convolution_that_is_quantised_dynamically_is_cured_per_channel(tmp_path):
    model, inputs = convolutions(spread=100)

    finding = the_fault(exported(tmp_path, model, inputs), "int8", inputs=[inputs])

    assert "output channel 2" in finding.title and "per_channel=True" in finding.fix.text


class Batches(ort.CalibrationDataReader):
    def __init__(self, x):
        self.left = [None, {"x": np.asarray(x)}]

    def get_next(self):
        return self.left.pop()


@pytest.mark.parametrize(
    ("spread", "gain", "words"),
    [(1, 1, None), (1, 0.1, "is clipped"), (100, 1, "output channel 2")],
)
@pytest.mark.parametrize("form", ort.QuantFormat)
def test_static_onnx_model(spread, gain, words, form, tmp_path):
    model, (x,) = convolutions(spread)
    path, other = exported(tmp_path, model, (x,)), tmp_path / "static.onnx"
    ort.quantize_static(path, other, Batches(gain * x), quant_format=form)

    if words is None:
        assert "2 quantised layers" in assert_silent(path, other, inputs=[(x,)])["summary"]
    else:
        finding = the_fault(path, other, inputs=[(x,)])
        assert words in finding.title and "Leave" not in finding.fix.text and finding.fix.verified
