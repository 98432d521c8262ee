"""The blamed operation as a capsule: what it holds, and what a replay makes of it."""

import json

import onnx
import pytest
import torch
from support.comparing import replayed, subjects, the_fault
from support.harness import ROOT

from firstfault.compare import rerun
from firstfault.errors import UsageError
from firstfault.storage.capsule_folder import read_capsule

pytestmark = pytest.mark.filterwarnings("ignore")
CASES, PORTS = subjects("precisions"), subjects("ports")


def rerun_here(folder):
    """As `replay` does in a process of its own, which would have to load PyTorch again."""
    capsule = read_capsule(folder)
    return rerun.answer(capsule.program, capsule.tensors)


def kernels(folder):
    return [step["op"] for step in read_capsule(folder).program.definition["steps"]]


def edit(folder, change):
    manifest = json.loads((folder / "capsule/capsule.json").read_text())
    change(manifest["program"]["definition"])
    (folder / "capsule/capsule.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("name", "candidate", "backward", "kernel"),
    [
        ("quiet_signal", "float16", False, "aten.pow.Tensor_Scalar"),
        ("scores_scaled_late", "autocast-float16", False, "aten.bmm.default"),
        ("large_statistics", "float16", False, "aten._to_copy.default"),
        ("mask_constant", "float16", False, "aten.masked_fill.Scalar"),
        ("steep_gradient", "float16", True, "aten.div.Tensor"),
    ],
)
def test_fault_in_half_precision_comes_back(tmp_path, name, candidate, backward, kernel):
    the_fault(getattr(CASES, name)(fixed=False), candidate, backward=backward, out=tmp_path)

    assert kernel in kernels(tmp_path)
    assert rerun_here(tmp_path)["reproduced"]


def test_finite_error_of_a_port_comes_back_until_the_operation_is_mended(tmp_path, capsys):
    the_fault(PORTS.original, PORTS.port("eps"), out=tmp_path)

    assert kernels(tmp_path) == ["aten.native_layer_norm.default"]
    answer = rerun_here(tmp_path)
    assert answer["reproduced"] and answer["now"] == answer["then"]
    script = tmp_path / "capsule/repro.py"
    exec(script.read_text(), {"__file__": str(script)})
    assert "tensor(" in capsys.readouterr().out

    edit(tmp_path, lambda definition: definition["steps"][0]["args"].__setitem__(-1, 1e-5))
    assert rerun_here(tmp_path)["reproduced"] is False

    edit(tmp_path, lambda definition: definition["steps"][0].update(op="aten.from_file.default"))
    assert "does more than compute" in rerun_here(tmp_path)["refused"]


def test_onnx_node_replays_and_may_name_no_file(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.LeakyReLU(0.2), torch.nn.Tanh())
    subject, path = (model, (torch.randn(6, 4),)), tmp_path / "model.onnx"
    torch.onnx.export(*subject, path, dynamo=False)
    graph = onnx.load(path)
    graph.graph.node[1].attribute[0].f = 0.01
    onnx.save(graph, path)

    the_fault(subject, path, out=(out := tmp_path / "out"))

    finding = replayed(out)
    assert (finding.op, finding.reproduced) == ("LeakyRelu", True)
    edit(out, lambda model: model["graph"]["node"][0]["attribute"][0].update(f=0.2))
    assert rerun_here(out)["reproduced"] is False
    weight = {"name": "w", "externalData": [{"key": "location", "value": "model.onnx"}]}
    edit(out, lambda model: model["graph"].update(initializer=[weight]))
    assert rerun_here(out) == {"refused": "one of its tensors names a file"}


def test_operation_folder_of_format_1_opens_and_says_that_nothing_ran():
    finding = replayed(ROOT / "tests/formats/operation-1")

    assert (finding.op, finding.location.line, finding.reproduced) == ("clamp", 8, None)
    assert "Nothing was run again" in finding.aftermath and "off by 36%" in finding.aftermath


def test_capsule_with_a_program_of_another_shape_is_refused(tmp_path):
    the_fault(CASES.softmax_by_hand(fixed=False), "float16", out=tmp_path)

    edit(tmp_path, lambda definition: definition.pop("steps"))
    assert rerun_here(tmp_path) == {"refused": "`steps` is missing"}
    (tmp_path / "capsule/capsule.json").write_text('{"format": 2, "program": 5}')
    with pytest.raises(UsageError, match="is not a firstfault capsule"):
        read_capsule(tmp_path)
