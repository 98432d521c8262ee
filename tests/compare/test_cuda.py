"""`--candidate cuda`. These need a GPU."""

import pytest
import torch
from support.comparing import assert_silent, replayed, subjects, the_fault
from torch import nn

pytestmark = pytest.mark.cuda
CASES = subjects("precisions")


def wide_convolutions():
    """Wide enough for cuDNN to choose its TF32 kernels."""
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(64, 8, 1))
    return model.eval(), (torch.randn(4, 64, 32, 32),)


@torch.library.custom_op("firstfault_tests::squash", mutates_args=())
def squash(x: torch.Tensor, is_faulty: bool) -> torch.Tensor:
    """A kernel whose CUDA form may be another function."""
    return nn.functional.softsign(x) if is_faulty and x.is_cuda else x.tanh()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "build", [wide_convolutions, CASES.convolutions_in_place, CASES.library_layers]
)
def test_healthy_model_is_silent(build, backward):
    assert "cuda:0" in assert_silent(build, "cuda", backward=backward)["ran_on"]


def test_recurrent_layer_on_cudnn_is_silent():
    assert_silent(CASES.recurrent, "cuda")


@pytest.mark.parametrize("is_faulty", [True, False])
def test_wrong_kernel_among_convolutions_is_named_and_the_cpu_cures_it(is_faulty, tmp_path):
    model, inputs = wide_convolutions()
    model[5] = CASES.Formula(lambda x: squash(x, is_faulty))
    if not is_faulty:
        assert_silent((model, inputs), "cuda")
        return

    finding = the_fault((model, inputs), "cuda", out=tmp_path)

    assert (finding.op, finding.module, finding.fix.verified) == ("squash", "5", True)
    assert replayed(tmp_path).evidence["replay"]["then"]["nmse"] > 1e-3
