"""Commands on the real ggml: llama-cli, and a small program whose kernel can be made faulty."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.comparing import SUBJECTS, assert_silent, facts, replayed, the_fault
from support.pages import assert_shows, examples
from support.workshop import require

import firstfault
from firstfault.compare.backends.ggml import curing
from firstfault.errors import UsageError
from firstfault.render.terminal import plain_text


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    require(os.environ.get("FIRSTFAULT_TEST_GGML"), "a libggml with BLAS in FIRSTFAULT_TEST_GGML")
    folder, ggml = tmp_path_factory.mktemp("ggml"), Path(os.environ["FIRSTFAULT_TEST_GGML"])
    libraries = [ggml, ggml.with_name("libggml-base.so.0"), f"-Wl,-rpath,{ggml.parent}"]
    program = ["program", SUBJECTS / "ggml_program.c", *libraries, "-Wl,--allow-shlib-undefined"]
    for words in (program, ["kernel.so", "-shared", "-fPIC", SUBJECTS / "ggml_kernel.c"]):
        subprocess.run(["cc", "-o", *words], cwd=folder, check=True)
    return folder


@pytest.fixture
def plant(built, monkeypatch):
    def plant(fault):
        monkeypatch.setenv("KERNEL_FAULT", fault)
        monkeypatch.setenv("LD_PRELOAD", f"{built}/kernel.so {os.environ['FIRSTFAULT_TEST_GGML']}")

    return plant


def test_wrong_kernel_is_cured_by_the_fewest_nodes_and_replays(built, plant, tmp_path, monkeypatch):
    plant("result")

    finding = the_fault([built / "program", "1"], "cpu", out=tmp_path)

    assert (finding.op, finding.count, finding.fix.verified) == ("NORM", 3, True)
    assert [suspect["node"] for suspect in finding.evidence["suspects"]] == ["graph 0: node_3"]
    # The page's run needs Vulkan. Its title, cause and table read as this one's do.
    shown = examples("Whisper")[0][1].partition("fix ")[0]
    shown = shown.replace("MUL_MAT", "NORM").replace("Vulkan0", "CPU")
    assert_shows(shown, plain_text(finding))
    assert replayed(tmp_path).reproduced
    monkeypatch.setenv("LD_PRELOAD", os.environ["FIRSTFAULT_TEST_GGML"])
    assert replayed(tmp_path).reproduced is False

    manifest = json.loads((tmp_path / "capsule/capsule.json").read_text())
    manifest["program"]["definition"]["op"] = "MAP_CUSTOM1"
    (tmp_path / "capsule/capsule.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match="not known to only compute"):
        replayed(tmp_path)


def test_search_that_runs_out_of_time_says_so(built, plant, monkeypatch):
    plant("result")
    monkeypatch.setattr(curing, "_SEARCH_S", 0)
    monkeypatch.setattr(curing, "_SEARCH_RUNS", 0)

    finding = the_fault([built / "program", "1"], "cpu")

    assert len(finding.evidence["suspects"]) == 3 and "ran out of time" in finding.fix.text


def test_kernel_that_writes_to_its_operand_is_named(built, plant):
    plant("operand")

    first = firstfault.compare_models([built / "program", "1"], "cpu").findings[0]

    assert (first.rule, first.op) == ("divergence/overwrite", "NORM")


def test_graphs_that_are_left_out_are_counted(built):
    few = assert_silent([built / "program", "5"], "CPU", graphs=2)
    every = assert_silent([built / "program", "5"], "CPU")

    assert few["operations"] == 18 and "the last 3 of 5 graphs" in few["summary"]
    assert every["operations"] == 45 and "Not compared" not in every["summary"]


def test_program_with_random_inputs_is_called_that_and_is_still_compared(built, plant):
    report = firstfault.compare_models([built / "program", "2", "random"], "cpu")

    assert [finding.rule for finding in report.findings] == ["divergence/nondeterministic"]
    assert (facts(report)["operations"], facts(report)["inputs"][0]["error"]) == (18, 0)

    plant("result")
    first = firstfault.compare_models([built / "program", "1", "random"], "cpu").findings[0]
    assert (first.op, first.fix.verified) == ("NORM", True)


def test_kernel_whose_result_varies_is_called_nondeterministic(built, plant):
    plant("race")

    report = firstfault.compare_models([built / "program", "1"], "cpu")

    assert [finding.title for finding in report.findings] == ["the candidate is nondeterministic"]


def write_llama(path, width=64):
    """One layer with random weights, and a token for each byte."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {"context_length": 256, "embedding_length": width, "feed_forward_length": width}
    for key, size in {**sizes, "block_count": 1, "attention.head_count": 2}.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))])
    writer.add_token_types([2, 3, 3] + [6] * 256)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    layer = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    rows = {"token_embd": 259, "output": 259, **{f"blk.0.{name}": width for name in layer}}
    for name, count in rows.items():
        weight = random.normal(0, width**-0.5, (count, width)).astype(np.float16)
        if name == "output":  # It writes only the letters a to z.
            weight[:100] = weight[126:] = 0
        writer.add_tensor(f"{name}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_llama_cli_agrees_on_blas(built, tmp_path):
    write_llama(tmp_path / "tiny.gguf")
    program = Path(os.environ["FIRSTFAULT_TEST_GGML"]).parents[1] / "bin/llama-cli"
    options = ["-p", "a prompt that is long enough", "-n", "3", "-st", "-t", "1", "--temp", "0"]

    found = assert_silent([program, "-m", tmp_path / "tiny.gguf", *options], "BLAS")

    assert found["ran_on"]["BLAS"] > 0 and "the text changes" not in found["summary"]


def test_reference_that_gets_hold_of_blas_is_warned_of(built):
    finding = the_fault([built / "program", "1", "registry"], "BLAS")

    assert (finding.rule, finding.op, finding.count) == ("divergence/placement", "MUL_MAT", 3)
