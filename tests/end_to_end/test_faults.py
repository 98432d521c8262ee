"""Each faulty program gets one finding, with the right rule, line, step and reason."""

import re
from typing import NamedTuple

import pytest
from support.cures import assert_capsule_replays, assert_cured
from support.harness import PROGRAMS, STOPPED, text_of, warm_watch, watch

from firstfault.findings.catalogue import RULES, Needs

# The other rules have their subjects in tests/doctor, tests/compare, tests/diff, tests/ranks and
# tests/paddle_adapter.
AS_SCENES = ("exception", "memory", "learning")  # Their programs and twins stand in tables.
RULE_OF_FOLDER = {
    r.id.partition("/")[2]: r.id
    for r in RULES.values()
    if r.needs not in (Needs.DOCTOR, Needs.COMPARE, Needs.DIFF)
    and r.family not in ("distributed", *AS_SCENES)
    and r.id != "ineffective/setting"
}
SIGFPE, SIGBUS, SIGKILL = -8, -7, -9
# One crash of each kind meets our handlers in their real order. A SIGKILL needs the real parent.
STARTS_AFRESH = re.compile(r"killed/|signal/(faulty|in_worker)|out-of-memory/faulty")
RUINS = None  # Its bad update goes ahead, and it ends as it does alone.


class Expected(NamedTuple):
    line: str  # Part of the line that is blamed.
    step: int | range | None
    status: int | None
    says: tuple[str, ...]


def fault(line, step, status, *says):
    return Expected(line, step, status, says)


FAULTS = {
    "input/faulty": fault(
        "F.mse_loss", 8, RUINS, "position 6 of the batch", "sample 70", "stored data"
    ),
    "input/constant_column_in_numpy": fault(
        "model(features", 0, RUINS, "[0, 3]", "`divide` at line 10"
    ),
    "input/rare_row_made_in_set_up": fault("income.log()", 13, RUINS, "[133, 1]", "position 3"),
    "input/spectrogram_in_spawned_worker": fault(
        ".abs().log()", range(8), RUINS, "sample 41", "`log` of 0"
    ),
    "input/target_masked_too_late": fault("torch.where", 6, RUINS, "[5, 2]", "before the loss"),
    "compiled/faulty": fault("model(x)", 3, STOPPED, "Dropout was off", "--candidate compile"),
    "forward/faulty": fault(".log()", 7, RUINS, "`log` of 0", "log_softmax"),
    "forward/accuracy_hides_it": fault("mask.sum", 0, 0, "divides by zero"),
    "forward/advantage_of_one": fault("returns.std()", 4, RUINS, "single element"),
    "forward/all_keys_padded": fault("key_padding_mask", 4, RUINS, "fully masked row"),
    "forward/both_logs_of_a_sigmoid": fault("torch.log(p)", 5, RUINS, "`log` of 0"),
    "forward/compiled_model": fault("x.norm", 3, RUINS, "divides by zero in `model`"),
    "forward/ctc_target_too_long": fault("criterion(scores", 5, RUINS, "no possible alignment"),
    "forward/deep_stack": fault("model(torch", 0, RUINS, "explodes through", "per layer"),
    "forward/distribution_rejects_it": fault(".sqrt()", 3, 1, "`sqrt` of a negative number"),
    "forward/generate_with_cache": fault(
        "model.generate", 0, 1, "overflows float16", "transformer.h.1"
    ),
    "forward/gives_up_after_test": fault(".exp()", 4, 1, "`exp` overflows float32"),
    "forward/lightning_accumulates": fault("truth.sum", 2, RUINS, "divides by zero", "[3]"),
    "forward/long_evaluation_sum": fault("error[positive]", 0, 0, "empty tensor"),
    "forward/mask_times_infinity": fault('float("-inf")', 0, RUINS, "0 * -inf"),
    "forward/nan_becomes_index": fault("x.max()", 4, 1, "divides by zero"),
    "forward/penalty_kept_in_attribute": fault("self.kl =", 5, RUINS, "`log` of a negative number"),
    "forward/stateful_and_random": fault("/ margin", 10, RUINS, "divides by zero"),
    "forward/trainer_custom_loss": fault("losses *", range(8), RUINS, "divides by zero"),
    "backward/faulty": fault("torch.acos", 5, RUINS, "`acos` has no finite gradient at 1"),
    "backward/custom_optimizer": fault(".sqrt()", 3, RUINS, "`sqrt` has no finite gradient at 0"),
    "backward/distance_diagonal_in_checkpoint": fault(
        ".sqrt()", 0, RUINS, "`sqrt` has no finite gradient"
    ),
    "backward/gradient_normalised_by_hand": fault("parameter.grad /=", 3, RUINS, "divides by zero"),
    "backward/graph_spans_two_optimizers": fault(
        "raw.pow", 5, RUINS, "`pow` has no finite gradient at 0"
    ),
    "backward/long_sequence_in_rnn": fault(
        "model(torch", 6, RUINS, "gradient explodes", "400 along", "had 5"
    ),
    "backward/long_sentence_in_decoder": fault(
        "self.decoder(", 24, RUINS, "`decoder` (GRUCell)", "240 along", "3 to 6"
    ),
    "backward/loop_written_by_hand": fault("torch.tanh(", 4, RUINS, "gradient explodes"),
    "backward/repeated_eigenvalues": fault("eigh", 2, RUINS, "repeated"),
    "backward/scaler_collapses": fault(".pow(0.5)", range(40), 0, "`pow` has no finite gradient"),
    "parameter/faulty": fault(
        "load_state_dict", 5, RUINS, "`model.0.weight`", "[2, 1]", "update of step 4"
    ),
    "parameter/dead_code_in_codebook": fault(
        "self.codes.data.copy_", 5, RUINS, "`model.codes` holds NaN"
    ),
    "parameter/renormalised_after_update": fault("model.weight /=", 4, RUINS, "update of step 0"),
    "buffer/faulty": fault("model(x)", 4, 0, "`model.1.running_mean`", "finite before step 4"),
    "buffer/class_weight_of_absent_class": fault(
        "1.0 / counts", 0, RUINS, "`criterion.weight` holds inf"
    ),
    "optimizer/faulty": fault("optimizer.step()", 0, RUINS, "eps is 0 in float16"),
    "optimizer/hand_written_rmsprop": fault("weight.data -=", 4, RUINS, "0 / 0"),
    "explosion/faulty": fault(
        "optim.SGD", range(3, 40), RUINS, "diverges", "learning rate was 0.05"
    ),
    "explosion/rate_jumps_late": fault("optim.SGD", range(100, 200), RUINS, "diverges", "10"),
    "unlocated/faulty": fault("model(torch", 5, RUINS, "not found", "--deep-from 4"),
    "position/faulty": fault("model(ids)", 0, 1, "positions from 2", "to 16 tokens"),
    "position/bert_too_long": fault("BertModel(config)", 0, 1, "21 tokens", "to 16 tokens"),
    "position/sinusoid_too_short": fault("self.table[", 4, 1, "11 tokens", "`model.1.table`"),
    "length-sentinel/faulty": fault(
        "model(torch", 0, 1, "`block_size` is 1e+30", "model_max_length = 16"
    ),
    "length-sentinel/as_max_length": fault("max_length=", 0, 1, "sentinel"),
    "token-type/faulty": fault("token_type_ids", 0, 1, "token type 1", "1 row", "[0, 3]"),
    "vocabulary/faulty": fault(
        "model(**", 0, 1, "'<image>'", "6 tokens", "resize_token_embeddings"
    ),
    "vocabulary/ignored_label_as_input": fault("model(labels)", 3, 1, "-100 is negative"),
    "label/faulty": fault("cross_entropy", range(9), 1, "labels start at 1", "Subtract 1"),
    "label/one_hot_in_worker": fault("F.one_hot", 0, 1, "label 7", "sample 13"),
    "label/void_pixels": fault("CrossEntropyLoss", 6, 1, "[1, 2, 3]", "ignore_index=255"),
    "out-of-range/faulty": fault("betas.gather", range(20), 1, "`betas`", "one past the end"),
    "out-of-range/edge_to_missing_node": fault("scatter_add", 3, 1, "index 9", "size 6"),
    "signal/faulty": fault(
        "torch.tensor(features", 5, SIGBUS, "SIGBUS", "features.npy", "truncated"
    ),
    "signal/in_worker": fault(
        "string_at", range(13), 1, "loader worker", "SIGSEGV", "null pointer"
    ),
    "signal/integer_division": fault("torch.div", 2, SIGFPE, "SIGFPE", "libtorch_cpu.so"),
    "signal/abort": fault("os.abort", 3, -6, "SIGABRT"),
    "signal/illegal_instruction": fault("kernel()", 2, -4, "SIGILL", "does not have"),
    "killed/faulty": fault("torch.randn", 6, SIGKILL, "SIGKILL", "last one that was seen"),
    "killed/in_worker": fault("", range(1), 1, "loader worker", "SIGKILL"),
    "out-of-memory/faulty": fault("hidden", range(50, 150), 1, "had been growing", "MiB per step"),
    "out-of-memory/all_pairs_at_once": fault("- x)", 7, 1, "32.7 TiB", "broadcast"),
}


def assert_diagnosed(run, name):
    expected, finding = FAULTS[name], run.finding
    assert finding["rule"] == RULE_OF_FOLDER[name.partition("/")[0]]
    assert finding["location"]["file"] == "train.py"
    assert expected.line in finding["location"]["source"]
    assert finding["step"] in (expected.step if type(expected.step) is range else [expected.step])
    for words in expected.says:
        assert words in text_of(finding)
    assert ("went ahead" in (finding["aftermath"] or "")) == (expected.status is RUINS)
    assert run.status in ((0, 1) if expected.status is RUINS else (expected.status,))
    assert run.report["outcome"]["stopped"] == (expected.status == STOPPED)
    assert {"rule": finding["rule"], "state": "failed", "reason": None} in run.report["checks"]


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_diagnosed_on_one_screen_with_its_fix_and_capsule(tmp_path, name):
    run = (watch if STARTS_AFRESH.match(name) else warm_watch)(
        tmp_path,
        PROGRAMS / f"{name}.py",
        *["--on-fault", "stop"] * (FAULTS[name].status == STOPPED),
    )

    assert_diagnosed(run, name)
    shown = run.stderr[run.stderr.index(f"[{run.finding['rule']}]") :]
    assert shown[: shown.index("\nmore ")].count("\n") < 40
    assert_cured(run, name)
    assert_capsule_replays(run, name)


@pytest.mark.parametrize(
    "name",
    ["forward/faulty", "backward/faulty", "buffer/faulty", "optimizer/faulty", "explosion/faulty"],
)
def test_checks_for_accelerators_find_the_same_fault(tmp_path, name):
    assert_diagnosed(warm_watch(tmp_path, PROGRAMS / f"{name}.py", "--like-cuda"), name)


@pytest.mark.parametrize("name", ["forward/long_evaluation_sum", "backward/long_sequence_in_rnn"])
def test_several_threads_find_the_same_fault(tmp_path, name):
    assert_diagnosed(warm_watch(tmp_path, PROGRAMS / f"{name}.py", threads=4), name)


def test_weights_are_put_back_after_an_optimizer_of_the_programs_own(tmp_path):
    run = warm_watch(tmp_path, PROGRAMS / "backward/custom_optimizer.py", "--on-fault", "stop")

    assert run.stdout == "finite: True\n"


def test_every_faulty_program_has_its_expectation():
    programs = {f"{path.parent.name}/{path.stem}" for path in PROGRAMS.glob("*/*.py")}
    healthy = {
        n for n in programs if n.startswith("healthy/") or n.endswith(("fixed", "lookalike"))
    }

    annotated = {n for n in programs if "# expect:" in (PROGRAMS / f"{n}.py").read_text()}

    assert programs - healthy - annotated == set(FAULTS)


@pytest.mark.parametrize("folder", RULE_OF_FOLDER)
def test_every_rule_has_its_three_programs(folder):
    assert {"faulty", "fixed", "lookalike"} <= {p.stem for p in (PROGRAMS / folder).iterdir()}


@pytest.mark.parametrize("rule", [r.id for r in RULES.values() if r.family in AS_SCENES])
def test_every_other_rule_is_expected_by_some_test(rule):
    folders = ("end_to_end", "learning", "memory", "support", "contract")
    tests = (path for folder in folders for path in (PROGRAMS.parent / folder).glob("*.py"))
    spellings = (f'"{rule}"', f'"{rule.partition("/")[2]}"')

    assert any(spelling in path.read_text() for path in tests for spelling in spellings)


def test_range_of_labels_is_not_taken_from_a_tensor_that_they_are_computed_from(tmp_path):
    program = """
        import torch
        ages = torch.arange(90)
        labels = ages // 30 + 1
        torch.nn.functional.cross_entropy(torch.nn.Linear(2, 3)(torch.ones(90, 2)), labels)
    """

    finding = warm_watch(tmp_path, program).finding

    assert (finding["rule"], "89" in text_of(finding)) == ("index/label", False)
    assert "from 1 to 3" in text_of(finding)
