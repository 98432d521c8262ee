"""ONNX Runtime as the candidate, and as the reference."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from support.comparing import assert_silent, is_only_placed, subjects, the_fault

import firstfault
from firstfault.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore")
SPOTTER, CASES = subjects("keyword_spotter"), subjects("precisions")


def export(path, model, example, **options):
    torch.onnx.export(model, example, path, dynamo=False, opset_version=17, **options)
    return path


def spotter(path, frames):
    example, free = (torch.randn(1, SPOTTER.BANDS, frames),), {"features": {0: "n", 2: "frames"}}
    return export(path, SPOTTER.build()[0], example, input_names=["features"], dynamic_axes=free)


def graph(path, nodes, shape, **weights):
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in "xy")
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    whole = helper.make_graph(nodes, "graph", [x], [y], stored)
    onnx.save(
        helper.make_model(whole, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("onnx") / "model.onnx", *subjects("ports").original())


def test_size_that_tracing_froze_is_found(tmp_path):
    finding = the_fault(SPOTTER.build, spotter(tmp_path / "frozen.onnx", 40))

    assert (finding.op, finding.module, is_only_placed(finding)) == ("Div", "clip_summary", True)
    assert "`Div(40)` and the reference `div(52)`" in finding.cause
    assert "holds 40 where the reference has 52" in finding.fix.text
    assert "x.sum(-1) / frames" in finding.location.source


def test_branch_that_tracing_dropped_is_shown_with_its_module(tmp_path):
    model, (x,) = CASES.around(lambda x: x / x.abs().max() if x.abs().max() > 9 else x)
    path = export(tmp_path / "model.onnx", model, (x,))

    finding = the_fault((model, (20 * x,)), path)

    assert finding.module == "exit" and finding.title.startswith("the reference's `div` in `core`")
    assert_silent((model, (x,)), path)


def test_export_with_folded_batch_norms_is_silent(tmp_path):
    assert_silent(SPOTTER.build, spotter(tmp_path / "right.onnx", 52))


def test_model_is_exported_if_no_file_is_given():
    assert list(assert_silent(SPOTTER.build, "onnxruntime")["ran_on"]) == ["CPUExecutionProvider"]


def test_fused_graph_is_what_is_compared_and_is_silent(decoder, tmp_path):
    assert_silent(decoder, "onnxruntime", out=tmp_path)

    assert "Gelu" not in {node.op_type for node in onnx.load(decoder).graph.node}
    assert "Gelu" in (tmp_path / "operations.csv").read_text()


def test_planted_fault_is_named(decoder, tmp_path):
    model = onnx.load(decoder)
    node = [node for node in model.graph.node if node.op_type == "Softmax"][1]
    node.attribute[0].i = 2
    onnx.save(model, tmp_path / "faulty.onnx")

    finding = the_fault(decoder, tmp_path / "faulty.onnx")

    assert (finding.evidence["node"], is_only_placed(finding)) == (node.name, True)


def test_float16_is_silent_where_it_only_rounds(decoder):
    assert assert_silent(decoder, "float16")["inputs"][0]["error"] > 1e-5


def test_overflow_in_float16_is_named(tmp_path):
    nodes = [
        helper.make_node("Mul", ["x", "gain"], ["loud"], "louder"),
        helper.make_node("Mul", ["loud", "loud"], ["energy"], "square"),
        helper.make_node("Sqrt", ["energy"], ["y"], "root"),
    ]
    path = graph(tmp_path / "model.onnx", nodes, [4, 8], gain=np.float32([300]))
    half = onnx.load(path)
    # The CPU computes float16 nodes in float32, so the narrowing has to be in the graph.
    half.graph.node.insert(2, helper.make_node("Cast", ["energy"], ["narrow"], "narrow", to=10))
    half.graph.node.insert(3, helper.make_node("Cast", ["narrow"], ["wide"], "widen", to=1))
    half.graph.node[4].input[0] = "wide"
    onnx.save(half, tmp_path / "half.onnx")

    finding = the_fault(path, tmp_path / "half.onnx")

    assert (finding.rule, finding.evidence["node"]) == ("divergence/overflow", "narrow")
    assert_silent(path, tmp_path / "half.onnx", inputs=[(np.full((4, 8), 0.1),)])


def test_graph_with_a_branch_runs_node_by_node(tmp_path):
    def branch(kind):
        result = helper.make_tensor_value_info(kind, TensorProto.FLOAT, [4])
        return helper.make_graph([helper.make_node(kind, ["x"], [kind])], kind, [], [result])

    choice = helper.make_node(
        "If", ["flag"], ["y"], then_branch=branch("Relu"), else_branch=branch("Neg")
    )
    path = graph(tmp_path / "model.onnx", [choice], [4], flag=np.array(True))

    assert "Not compared" not in assert_silent(path, "onnxruntime")["summary"]


def test_random_graph_is_called_nondeterministic(tmp_path):
    path = graph(
        tmp_path / "model.onnx", [helper.make_node("RandomNormalLike", ["x"], ["y"])], [64]
    )

    report = firstfault.compare_models(path, "onnxruntime")

    assert [finding.rule for finding in report.findings] == ["divergence/nondeterministic"]


def test_input_of_the_wrong_shape_is_refused(decoder, tmp_path):
    np.save(tmp_path / "short.npy", np.zeros((2, 5), int))

    with pytest.raises(UsageError, match=r"in shape \[2, 12\], not \[2, 5\]"):
        firstfault.compare_models(decoder, "onnxruntime", inputs=[tmp_path / "short.npy"])
