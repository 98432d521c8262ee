"""A Paddle port against its PyTorch original, and against another Paddle model."""

import numpy as np
import pytest
import torch
from support.comparing import SUBJECTS, assert_silent, is_only_placed, replayed, subjects, the_fault

import firstfault
from firstfault.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def scene():
    return subjects("paddle_port")


def test_sound_port_is_silent_in_either_role_and_on_any_input(scene, tmp_path):
    file = SUBJECTS / "paddle_port.py"
    np.save(tmp_path / "tokens.npy", np.arange(12).reshape(3, 4))

    found = assert_silent(f"{file}:original", f"{file}:port")

    assert found["operations"] > 15 and 0 < found["inputs"][0]["error"] < 1e-5
    assert_silent(scene.port, scene.original, inputs=[tmp_path / "tokens.npy"])
    assert_silent(scene.original, scene.port()[0], inputs=[tmp_path / "tokens.npy"])


@pytest.mark.parametrize(
    ("mistake", "module", "words"),
    [
        ("eps", "1.before", "`layer_norm(0.0009"),
        ("square", "1.merge", "`1.merge.weight` is transposed"),
        ("no gelu", "1", "`gelu` in `1` (Block) is missing before `add`"),
    ],
)
def test_mistake_in_the_port_is_found_at_its_line(scene, mistake, module, words):
    finding = the_fault(scene.original, scene.port(mistake))

    assert (finding.module, finding.count, is_only_placed(finding)) == (module, scene.DEPTH, True)
    assert words in finding.title + finding.cause
    assert finding.location.file.endswith("paddle_port.py")


def test_two_paddle_models_are_compared_and_paddle_is_left_as_it_was(scene, tmp_path):
    paddle, sound, faulty = scene.paddle, scene.port(), scene.port("eps")
    functions = paddle._C_ops.matmul, vars(paddle.Tensor)["__add__"]
    paddle.seed(5)
    draw = paddle.rand([3]).tolist()
    paddle.seed(5)

    assert the_fault(sound, faulty, out=tmp_path).op == "layer_norm"

    assert functions == (paddle._C_ops.matmul, vars(paddle.Tensor)["__add__"])
    assert paddle.rand([3]).tolist() == draw
    assert replayed(tmp_path).reproduced is None


def test_paddle_model_with_dropout_on_is_called_nondeterministic(scene):
    report = firstfault.compare_models(
        (torch.nn.Identity(), torch.ones(99)), scene.paddle.nn.Dropout()
    )

    assert [finding.title for finding in report.findings] == ["the candidate is nondeterministic"]


def test_what_paddle_cannot_be_compared_with_is_refused(scene):
    with pytest.raises(UsageError, match="another Paddle model, a PyTorch one or an"):
        firstfault.compare_models(scene.port, "compile")
    with pytest.raises(UsageError, match=r"the reference fails on its input \(float32\[3\]\)"):
        firstfault.compare_models(scene.port, scene.original, inputs=[(np.zeros(3),)])
