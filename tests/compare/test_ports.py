"""A PyTorch model against a port of it, and against itself compiled."""

import operator

import pytest
import torch
from support.comparing import assert_silent, is_only_placed, subjects, the_fault
from torch import nn
from torch.nn import functional as F

import firstfault
from firstfault.compare import rerun
from firstfault.storage.capsule_folder import read_capsule

PORTS, CASES = subjects("ports"), subjects("precisions")


def test_port_that_fuses_folds_and_reorders_is_silent():
    found = assert_silent(PORTS.original, PORTS.port())

    assert 0 < found["inputs"][0]["error"] < 1e-5


def test_sound_port_in_half_precision_is_silent():
    model, inputs = subjects("language_model").original()

    assert_silent(subjects("language_model").original, (model.bfloat16(), inputs))


@pytest.mark.parametrize(
    ("mistake", "operation", "module", "words", "advice"),
    [
        ("eps", "layer_norm", "layers.0.before", "eps=0.1", "eps=1e-05)`, as the reference does"),
        ("order", "scaled_dot_product_attention", "layers.0", "`linear` in `layers.0.qkv`", None),
        ("bias", "linear", "layers.0.shrink", "layers.0.shrink.bias", "Copy the reference's"),
        ("base", "pow", "layers.0", "500000", "Use `pow(10000)`"),
        ("heads", "reshape", "layers.0", "counterpart", None),
        (
            "no activation",
            "linear",
            "layers.0.shrink",
            "`gelu` in `1` (Block) is missing before",
            "Add",
        ),
        ("gelu", "gelu", "layers.0", "tanh", "Use `gelu`"),
        ("extra step", "mul", "layers.0", "times 2", "Remove `mul(2)`"),
    ],
)
def test_mistake_is_found_in_the_first_layer_and_counted_in_all(
    mistake, operation, module, words, advice
):
    finding = the_fault(PORTS.original, PORTS.port(mistake))

    assert (finding.op, finding.module, finding.count) == (operation, module, PORTS.DEPTH)
    assert words in finding.title + finding.cause
    assert finding.fix.verified if mistake == "bias" else is_only_placed(finding)
    assert advice in finding.fix.text if advice else finding.fix is None


def test_mistake_in_one_layer_is_blamed_on_that_layer_alone():
    finding = the_fault(PORTS.original, PORTS.port("mask", layers=[1]))

    assert (finding.op, finding.module, finding.count) == (
        "scaled_dot_product_attention",
        "layers.1",
        1,
    )
    assert finding.title.endswith("lacks the reference's `masked_fill`")


class Sunk(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.sink = is_fused, nn.Parameter(torch.tensor([[2.0]]))

    def forward(self, x):
        if self.is_fused:
            return nn.functional.scaled_dot_product_attention(x, x, x, scale=1.0)
        return torch.cat([x @ x.T, self.sink.expand(len(x), 1)], -1).softmax(-1)[:, :-1] @ x


def test_weight_that_a_fused_operation_does_without_is_named():
    finding = the_fault((Sunk(False), (SAMPLES[0][:6] / 2,)), Sunk(True))

    assert finding.title == "`scaled_dot_product_attention` lacks the reference's `sink`"


@pytest.mark.parametrize(("divisor", "scale"), [(1, "1.0"), (3, "0.333333")])
def test_scale_that_fused_attention_needs_is_found_and_run(divisor, scale):
    def fused(**options):
        return CASES.around(lambda x: F.scaled_dot_product_attention(x, x, x, **options))

    by_hand = CASES.around(lambda x: (x @ x.mT / divisor).softmax(-1) @ x)

    finding = the_fault(by_hand, fused())

    assert finding.fix.verified and f"Pass `scale={scale}`" in finding.fix.text
    assert_silent(by_hand, fused(scale=float(scale)))


def test_unbiased_deviation_is_named_on_either_side_and_a_plain_factor_is_not():
    def by_hand(factor=1, **options):
        return CASES.around(
            lambda x: factor * (x - x.mean(-1, True)) / x.std(-1, keepdim=True, **options)
        )

    fused = CASES.around(lambda x: F.layer_norm(x, x.shape[-1:], eps=0))

    theirs, ours = the_fault(by_hand(), fused), the_fault(fused, by_hand())

    assert "The reference's `std` is unbiased" in theirs.cause and is_only_placed(theirs)
    assert ours.fix.verified and "Pass `correction=0` to `std`" in ours.fix.text
    assert "unbiased" not in the_fault(by_hand(0.9, correction=0), fused).cause
    assert_silent(fused, by_hand(correction=0))


def test_step_on_a_weight_is_missing_only_if_the_weights_are_equal():
    def fused(w):
        return CASES.around(lambda x, w: F.rms_norm(x, w.shape, w, 0), w=w)

    w = torch.linspace(-0.5, 0.5, CASES.WIDTH)
    gemma = CASES.around(lambda x, w: x * x.square().mean(-1, True).rsqrt() * (1 + w), w=w)

    finding = the_fault(gemma, fused(w))

    assert finding.fix.text == "Apply `add(1)` to `core.w` here." and is_only_placed(finding)
    assert the_fault(gemma, fused(2 + w)).rule == "divergence/weight"
    assert_silent(gemma, fused(1 + w))


def test_long_list_of_steps_still_names_each_kind():
    def long_way(x):
        for _ in range(4):
            x = (x * 2).sin() + 1
        return (x.erf() * 3).cos().cos().cos()

    assert "`erf`" in the_fault(CASES.around(long_way), CASES.around(torch.sigmoid)).cause


def test_square_weight_that_was_not_transposed_is_called_that():
    scene = subjects("language_model")
    model, inputs = scene.port()

    finding = the_fault(scene.original, (model, inputs))

    assert finding.rule == "divergence/weight"
    assert "`layers.0.mixer.merge.weight` is transposed" in finding.title
    for layer in model.layers:
        layer.mixer.merge.weight.data = layer.mixer.merge.weight.T
    assert_silent(scene.original, (model, inputs))


def test_last_step_that_is_missing_is_called_that():
    model, inputs = CASES.around(torch.tanh)

    finding = the_fault((nn.Sequential(model, nn.Sigmoid()), inputs), model)

    assert "`sigmoid` in `1` (Sigmoid) is missing after `linear` in `exit`" in finding.title
    assert is_only_placed(finding)
    assert_silent((nn.Sequential(model, nn.Dropout()).eval(), inputs), model)


def test_norm_with_a_wrong_epsilon_is_not_called_missing():
    def by_hand(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt() * 2

    def fused(x):
        return nn.functional.rms_norm(x, x.shape[-1:], torch.full(x.shape[-1:], 2.0), 1e-6)

    finding = the_fault(CASES.around(by_hand, scale=0.01), CASES.around(fused, scale=0.01))

    assert finding.op == "rms_norm" and "missing" not in finding.title


def test_write_into_a_tensor_that_is_read_again_is_blamed_on_the_writer():
    original = CASES.around(lambda x: x + x.relu().sin())

    finding = the_fault(original, CASES.around(lambda x: x + x.relu_().sin()))

    assert (finding.rule, finding.op, finding.fix.verified) == (
        "divergence/overwrite",
        "relu_",
        True,
    )
    assert "`add` in `core`" in finding.cause
    assert_silent(original, CASES.around(lambda x: x + x.relu().sin_()))
    assert the_fault(original, CASES.around(lambda x: x + x.relu().cos_())).op == "cos_"


def test_port_may_take_its_input_in_another_layout():
    x, layer = torch.randn(2, 6, 5), nn.Linear(5, 3)
    port = nn.Sequential(CASES.Formula(lambda x: x.mT), layer)

    assert_silent((layer, (x,)), (port, (x.mT.contiguous(),)))


def test_port_that_changes_its_input_is_named():
    plain, in_place = (nn.ReLU(), (torch.randn(9),)), nn.ReLU(inplace=True)

    assert the_fault(plain, in_place).rule == "divergence/overwrite"
    assert_silent((in_place, plain[1]), in_place)


def test_output_of_another_shape_is_a_fault():
    finding = the_fault((nn.Linear(4, 3), (torch.randn(2, 4),)), nn.Linear(4, 5))

    assert "has shape [2, 5], not [2, 3]" in finding.title


def normal_equations(x):
    """Two columns are nearly equal, so the matrix is nearly singular."""
    x = x.reshape(-1, x.shape[-1])
    near = torch.cat([x[:, :3], x[:, :1] + 1e-3 * x[:, 3:4]], 1)
    return near.T @ near, near.T @ x


class Solver(nn.Module):
    def __init__(self, solve, before=torch.tanh):
        super().__init__()
        self.solve, self.before = solve, before

    def forward(self, x):
        return self.solve(*normal_equations(self.before(x * 2)))


def by_inverse(matrix, targets):
    return matrix.double().inverse().float() @ targets


def in_other_order(matrix, targets):
    return torch.linalg.solve(matrix.flip(0, 1), targets.flip(0)).flip(0)


SAMPLES = (torch.randn(64, 8, generator=torch.Generator().manual_seed(0)),)


def test_ill_conditioned_operation_is_a_note_and_hides_no_fault_before_it():
    report = firstfault.compare_models((Solver(by_inverse), SAMPLES), Solver(in_other_order))

    (note,) = report.findings
    assert (report.outcome.status, note.rule) == (0, "divergence/ill-conditioned")
    assert note.op == "inverse"
    assert the_fault((Solver(by_inverse), SAMPLES), Solver(in_other_order, torch.erf)).op == "erf"


def test_candidate_that_is_nearer_to_float64_is_not_blamed():
    def by_squares(x):
        return (x + 300).square().mean(-1) - (x + 300).mean(-1).square()

    naive, sound = CASES.Formula(by_squares), CASES.Formula(lambda x: x.var(-1, correction=0))

    (note,) = firstfault.compare_models((naive, SAMPLES), sound).findings

    assert note.title.endswith("the candidate is the more exact side") and note.op == "sub"
    assert "float64, the reference confirms" in the_fault((sound, SAMPLES), naive).cause


def test_long_sum_that_cancels_is_excused_though_its_total_is_a_whole_number():
    values = (torch.randn(100_000, generator=torch.Generator().manual_seed(0)),)
    pairwise = CASES.Formula(lambda x: (x + 1000).sum() - 1e8)
    by_blocks = CASES.Formula(lambda x: sum((x + 1000).view(20, -1).sum(1)) - 1e8)

    (note,) = firstfault.compare_models((pairwise, values), by_blocks).findings

    assert (note.rule, note.op) == ("divergence/ill-conditioned", "sub")


def solves_in_another_order(graph, example_inputs):
    for node in graph.graph.nodes:
        node.target = in_other_order if node.target is torch.linalg.solve else node.target
    graph.recompile()
    return graph.forward


def test_compiler_is_excused_by_float64_unless_it_also_miscompiles():
    subject = Solver(torch.linalg.solve), SAMPLES

    with torch.compiler.set_stance(force_backend=solves_in_another_order):
        report = firstfault.compare_models(subject, "compile", backward=True)
    with torch.compiler.set_stance(force_backend=miscompiles_tanh_of_a_product):
        assert the_fault(subject, "compile").op == "tanh"

    assert [finding.rule for finding in report.findings] == ["divergence/ill-conditioned"]


def miscompiles_tanh_of_a_product(graph, example_inputs):
    """As a faulty fusion would: each operation compiles well alone."""
    aten = torch.ops.aten
    for node in graph.graph.nodes:
        is_tanh = node.target in (torch.tanh, aten.tanh.default)
        if is_tanh and any(n.target in (operator.mul, aten.mul.Tensor) for n in graph.graph.nodes):
            node.target = torch.nn.functional.softsign
    graph.recompile()
    return graph.forward


def gate(x):
    x = x.sin() + 1
    x = torch.tanh(x * 2)
    return x.cos()


def test_miscompiled_operation_is_found_at_its_line_and_sparing_its_module_cures(tmp_path):
    subject = CASES.around(gate)

    with torch.compiler.set_stance(force_backend=miscompiles_tanh_of_a_product):
        finding = the_fault(subject, "compile", out=tmp_path)
    with torch.compiler.set_stance(force_backend="eager"):
        firstfault.assert_models_agree(subject, "compile")
        capsule = read_capsule(tmp_path)
        assert rerun.answer(capsule.program, capsule.tensors)["reproduced"] is False

    assert (finding.op, finding.module, finding.fix.verified) == ("tanh", "core", True)
    assert "torch.tanh(x * 2)" in finding.location.source
    assert "compile `mul`, `tanh`." in finding.cause
