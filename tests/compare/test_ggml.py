"""Real whisper.cpp. Most tests use a Whisper of one narrow layer, which it runs in a blink."""

import os
import subprocess

import numpy as np
import pytest
import torch
import transformers
from support.comparing import assert_silent, is_only_placed, replayed, the_fault
from support.pages import assert_shows, examples
from support.workshop import require, tool

import firstfault
from firstfault.compare import input_files
from firstfault.errors import UsageError
from firstfault.render.terminal import plain_text

TINY = "openai/whisper-tiny"


@pytest.fixture(autouse=True)
def single_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with the model, and its conversion under `out`."""
    tool("whisper-cli")
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 256}
    config = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(d_model=64, max_target_positions=32, init_std=0.1, **config)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(TINY).save_pretrained(folder)
    found = assert_silent(folder, "whisper.cpp", out=folder / "out")
    assert found["operations"] > 50
    return folder


def command(small, wav):
    options = ["-t", "1", "-nfa", "-nf", "-nt", "-bs", "1", "-bo", "1"]
    return ["whisper-cli", "-m", small / "out/ggml-model.bin", "-f", wav, *options]


def test_corrupted_tensor_is_named_and_restoring_it_cures(small, tmp_path):
    raw = bytearray((small / "out/ggml-model.bin").read_bytes())
    name = b"encoder.blocks.0.mlp.2.weight"
    start = raw.index(name) + len(name)
    raw[start : start + 4096] = bytes(4096)
    (tmp_path / "bad.bin").write_bytes(raw)

    finding = the_fault(small, tmp_path / "bad.bin")

    assert (finding.evidence["tensor"], finding.fix.verified) == (name.decode(), True)


def test_quantised_weights_are_read_and_are_no_fault(small, tmp_path):
    quantise = ["whisper-quantize", small / "out/ggml-model.bin", tmp_path / "q.bin", "q5_0"]
    subprocess.run(quantise, check=True, capture_output=True)

    assert assert_silent(small, tmp_path / "q.bin")["inputs"][0]["error"] > 0.01

    raw = bytearray((tmp_path / "q.bin").read_bytes())
    start = raw.index(name := b"decoder.blocks.0.attn.key.weight") + len(name)
    raw[start : start + 1408] = bytes(1408)
    (tmp_path / "q.bin").write_bytes(raw)
    assert the_fault(small, tmp_path / "q.bin").evidence["tensor"] == name.decode()


def test_unmodified_command_agrees_with_itself_on_each_input(small, tmp_path):
    input_files.write_wav(tmp_path / "a.wav", input_files.made_sound(16_000), 16_000)

    found = assert_silent(command(small, "{input}"), "CPU", inputs=[tmp_path / "a.wav"])

    assert found["inputs"][0]["error"] == 0 and found["ran_on"]["CPU"] > 80


def test_missing_backend_and_broken_files_are_refused(small, tmp_path):
    model = small / "out/ggml-model.bin"
    (tmp_path / "short.bin").write_bytes(model.read_bytes()[:30])
    np.save(tmp_path / "a.npy", np.zeros(3))

    with pytest.raises(UsageError, match=r"has no backend Abacus; it has .*CPU"):
        firstfault.compare_models(model, "Abacus")
    with pytest.raises(UsageError, match="whisper-cli ended with"):
        firstfault.compare_models(tmp_path / "short.bin", "CPU")
    with pytest.raises(UsageError, match="cannot read sound"):
        firstfault.compare_models(model, "CPU", inputs=[tmp_path / "a.npy"])


def test_blas_agrees_with_the_cpu_and_is_kept_out_of_the_reference(small, monkeypatch):
    require(os.environ.get("FIRSTFAULT_TEST_GGML"), "a libggml with BLAS in FIRSTFAULT_TEST_GGML")
    monkeypatch.setenv("LD_PRELOAD", os.environ["FIRSTFAULT_TEST_GGML"])

    found = assert_silent(small / "out/ggml-model.bin", "BLAS")

    assert found["ran_on"]["BLAS"] > 5 and found["inputs"][0]["error"] > 0


def test_padding_that_flash_attention_attends_to_is_blamed_on_it(small, tmp_path):
    finding = the_fault(small / "out/ggml-model.bin", "whisper.cpp:flash-attn", out=tmp_path)

    assert finding.op == "FLASH_ATTN_EXT" and is_only_placed(finding)
    assert replayed(tmp_path).evidence["replay"]["then"]["nmse"] > 1e-4


@pytest.mark.skipif("GGML_VK_VISIBLE_DEVICES" not in os.environ, reason="no Vulkan device")
def test_float16_sums_on_vulkan_are_blamed_and_float32_cures(small, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", os.environ["FIRSTFAULT_TEST_GGML"])

    finding = the_fault(small / "out/ggml-model.bin", "Vulkan")

    assert finding.op == "MUL_MAT" and finding.fix.verified
    assert_shows(examples("Whisper")[0][1].partition("then ")[0], plain_text(finding))
