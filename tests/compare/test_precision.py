"""One PyTorch model in two precisions."""

import copy
import csv

import pytest
import torch
from support.comparing import assert_silent, facts, is_only_placed, subjects, the_fault
from support.harness import ROOT
from torch import nn

import firstfault

CASES = subjects("precisions")
FAULTS = [
    ("variance_by_moments", "bfloat16", "lost-precision", ("mean", "square")),
    ("softmax_by_hand", "float16", "overflow", ("exp",)),
    ("scores_scaled_late", "float16", "overflow", ("matmul",)),
    ("scores_scaled_late", "autocast-float16", "overflow", ("matmul",)),
    ("mask_constant", "float16", "exception", ("masked_fill",)),
    ("quiet_signal", "float16", "underflow", ("square",)),
    ("running_sum", "bfloat16", "lost-precision", ("zeros_like",)),
    ("frequencies_in_buffer", "bfloat16", "lost-precision", ("stored",)),
    ("large_statistics", "float16", "overflow", ("stored",)),
    ("decay_near_one", "bfloat16", "lost-precision", ("sub",)),
    ("epsilon_of_the_type", "bfloat16", "operation", ("add",)),
]
LOOKALIKES = [
    CASES.mask_overflows_harmlessly,
    CASES.large_values_that_fit,
    CASES.short_count,
    CASES.routed_experts,
    CASES.sharp_similarity,
    CASES.library_layers,
    CASES.convolutions_in_place,
    CASES.recurrent,
]


@pytest.mark.parametrize(("name", "candidate", "rule", "operations"), FAULTS)
def test_fault_is_named_and_cured_and_its_twin_is_silent(name, candidate, rule, operations):
    build = getattr(CASES, name)

    finding = the_fault(build(fixed=False), candidate)

    assert (finding.rule, finding.module) == (f"divergence/{rule}", "core")
    assert finding.op in operations
    assert is_only_placed(finding) if rule == "operation" else finding.fix.verified
    assert_silent(build(fixed=True), candidate)


@pytest.mark.parametrize("candidate", ["float16", "bfloat16", "autocast-bfloat16"])
@pytest.mark.parametrize("build", LOOKALIKES, ids=lambda build: build.__name__)
def test_lookalike_is_silent(build, candidate):
    assert assert_silent(build, candidate)["operations"] > 0


def test_overflow_behind_finite_logits_is_blamed_on_the_first_norm_that_has_it():
    finding = the_fault(subjects("decoder").build, "float16")

    assert (finding.op, finding.module) == ("pow", "blocks.3.attention_norm")
    assert "x.pow(2)" in finding.location.source
    assert {suspect["op"] for suspect in finding.evidence["suspects"]} == {"pow"}
    assert finding.evidence["output_after_fix"]["nmse"] < finding.evidence["output"]["nmse"] / 1e4


def test_amplified_rounding_is_traced_back_to_the_count():
    finding = the_fault(f"{ROOT}/examples/rotary.py:build", "bfloat16")

    assert (finding.op, finding.module) == ("arange", "phase_table")
    assert "`cos` amplifies" in finding.title
    assert finding.evidence["own"]["nmse"] ** 0.5 < finding.evidence["floor"]


def test_one_bad_row_is_found_and_the_pasted_fix_cures_it():
    model, inputs = subjects("recommender").build()

    finding = the_fault((model, inputs), "float16")

    assert (finding.rule, finding.op) == ("divergence/nonfinite", "normalize")
    assert finding.evidence["inherited"]["where"] == [41, 0]
    halves = {name: t.half() if t.is_floating_point() else t for name, t in inputs.items()}
    assert model.half()(**halves).isnan().any()
    exec(finding.fix.text.splitlines()[-1].strip(), {"firstfault": firstfault, "model": model})
    assert model(**halves).isfinite().all()


def test_accumulated_error_is_sized_and_only_a_tolerance_makes_it_a_fault():
    build = subjects("deep_encoder").build

    found = assert_silent(build, "bfloat16")

    assert 0.005 < found["inputs"][0]["error"] < 0.03 and "top choice" in found["summary"]
    assert the_fault(build, "bfloat16", tolerance=0.005).rule == "divergence/output"


def test_tolerance_can_accept_a_fault():
    assert_silent(CASES.decay_near_one(fixed=False), "bfloat16", tolerance=0.5)


def test_gradient_fault_shows_only_with_backward():
    assert_silent(CASES.steep_gradient(fixed=False), "float16")

    finding = the_fault(CASES.steep_gradient(fixed=False), "float16", backward=True)

    assert (finding.rule, finding.op, finding.fix.verified) == (
        "divergence/nonfinite",
        "sqrt",
        True,
    )
    assert_silent(CASES.steep_gradient(fixed=True), "float16", backward=True)
    assert_silent(CASES.library_layers, "bfloat16", backward=True)


class Triple(torch.autograd.Function):
    """Its backward has the given slope in half precision."""

    @staticmethod
    def forward(call, x, slope):
        call.slope = slope
        return x * 3

    @staticmethod
    def backward(call, gradient):
        return gradient * (call.slope if gradient.element_size() == 2 else 3), None


triple = Triple.apply


def test_wrong_backward_is_told_from_those_that_inherit_its_error(tmp_path):
    subject = CASES.around(lambda x: triple(x.sin(), 3.6).cos())

    finding = the_fault(subject, "float16", backward=True, out=tmp_path)

    assert (finding.rule, finding.op, finding.fix.verified) == (
        "divergence/operation",
        "Triple",
        True,
    )
    with (tmp_path / "operations.csv").open() as file:
        rows = {row["op"]: row for row in csv.DictReader(file)}
    wrong, heir = rows["Triple (backward)"], rows["sin (backward)"]
    assert float(wrong["own_error"]) == pytest.approx(0.2, 0.01) and wrong["blamed"] == "1"
    assert float(heir["own_error"]) < 1e-3 < 0.15 < float(heir["inherited_error"])
    assert_silent(subject, "float16")
    assert_silent(CASES.around(lambda x: triple(x.sin(), 3.0).cos()), "float16", backward=True)


@pytest.mark.parametrize(
    ("stream", "branch", "blamed"), [(2e4, 6e4, ("linear", "branch")), (4e4, 4e4, ("add", None))]
)
def test_sum_that_overflows_is_blamed_on_an_operand_that_makes_most_of_it(stream, branch, blamed):
    finding = the_fault(CASES.residual_sum(stream, branch), "float16")

    assert (finding.rule, finding.fix.verified) == ("divergence/overflow", True)
    assert (finding.op, finding.module) == blamed
    assert_silent(CASES.residual_sum(stream / 2, branch / 2), "float16")


def test_worst_of_several_inputs_is_named():
    model, (x,) = CASES.softmax_by_hand(fixed=False)

    report = firstfault.compare_models(model, "float16", inputs=[(x / 10,), (x,), (x / 20,)])

    assert facts(report)["worst_input"] == "input 1"
    assert [entry["faults"] for entry in facts(report)["inputs"]] == [0, 1, 0]


def test_model_with_dropout_on_is_called_nondeterministic():
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 8))

    report = firstfault.compare_models((model, (torch.randn(4, 8),)), "float16")

    assert report.outcome.status == 0
    assert [(f.rule, f.op) for f in report.findings] == [("divergence/nondeterministic", "dropout")]
    assert_silent((model.eval(), (torch.randn(4, 8),)), "float16")


@torch.library.custom_op("firstfault_tests::double", mutates_args=())
def double(x: torch.Tensor, in_place: bool) -> torch.Tensor:
    """A kernel whose half-precision form uses its operand as scratch space."""
    return x.mul_(2).clone() if in_place and x.dtype is torch.float16 else x * 2


def test_kernel_that_writes_to_its_operand_is_named():
    finding = the_fault(CASES.around(lambda x: double(x, True) + x), "float16")

    assert (finding.rule, finding.op) == ("divergence/overwrite", "double")
    assert_silent(CASES.around(lambda x: double(x, False) + x), "float16")
    assert_silent(CASES.around(lambda x: x.mul_(2) + x), "float16")


def test_model_inputs_and_random_state_are_left_as_they_were():
    model, inputs = CASES.convolutions_in_place()
    model.insert(0, nn.ReLU(inplace=True)).train()
    state, x, random = copy.deepcopy(model.state_dict()), inputs[0].clone(), torch.get_rng_state()

    firstfault.compare_models((model, inputs), "bfloat16", backward=True)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(inputs[0], x) and torch.equal(torch.get_rng_state(), random)
    assert all(p.grad is None and not p._backward_hooks for p in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())


def test_assertion_carries_the_finding():
    firstfault.assert_models_agree(CASES.softmax_by_hand(fixed=True), torch.float16)

    with pytest.raises(AssertionError, match=r"`exp` in `core` .* overflows float16"):
        firstfault.assert_models_agree(CASES.softmax_by_hand(fixed=False), torch.float16)
