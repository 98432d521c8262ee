"""The command, what it writes, and what it refuses."""

import json
import re
import sys

import numpy as np
import pytest
import safetensors.numpy
import soundfile
import torch
import transformers
from support.comparing import SUBJECTS, assert_silent, subjects, the_fault
from support.harness import ROOT, execute, firstfault

from firstfault.cli import main
from firstfault.compare import input_files
from firstfault.render.divergence import chart_lines
from firstfault.storage.capsule_folder import read_capsule
from firstfault.storage.operation_table import Point

DECODER = f"{SUBJECTS}/decoder.py:build"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """The command, in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        status = main(["compare", "--out", "out", *map(str, arguments)])
        return status, capsys.readouterr().err

    return run


def test_docs_show_what_the_example_prints(tmp_path):
    shown = re.search(r"```text\n(.*?)```", (ROOT / "docs/compare.md").read_text(), re.DOTALL)[1]

    run = firstfault(
        ROOT, "compare", "--out", tmp_path, "examples/rotary.py:build", "--candidate", "bfloat16"
    )

    def words(text):  # Figures and bars depend on the CPU.
        text = re.sub(r"replay \S+", "replay", text)
        return re.sub(r"\d[\d.e+-]*|[▁-█]+", "N", text[text.index("relative") :]).split()

    assert run.status == 1
    assert words(run.stderr.rpartition("firstfault: ")[0]) == words(shown)


def test_closed_stderr_changes_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    (tmp_path / "net.py").write_text(
        "import torch\nbuild = lambda: (torch.nn.Linear(2, 2), torch.ones(1, 2))"
    )

    out = ["--out", str(tmp_path / "out")]
    assert main(["compare", *out, f"{tmp_path}/net.py:build", "--candidate", "bfloat16"]) == 0


def test_every_option_is_documented(capsys):
    with pytest.raises(SystemExit):
        main(["compare", "--help"])

    options = set(re.findall(r"--[a-z]+", capsys.readouterr().out))
    assert options - set(re.findall(r"--[a-z]+", (ROOT / "docs/compare.md").read_text())) == {
        "--help"
    }


def test_overflow_leaves_a_capsule_its_operands_and_a_chart(compare, tmp_path, capsys):
    status, said = compare(DECODER, "--candidate", "float16")

    assert status == 1 and "firstfault replay out/capsule" in said
    assert read_capsule(tmp_path / "out").finding.op == "pow"
    saved = safetensors.numpy.load_file(tmp_path / "out/capsule/tensors.safetensors")
    assert np.allclose(saved["t0"].astype(float) ** 2, saved["reference"], rtol=2e-3, atol=1e-6)
    assert np.isinf(saved["candidate"]).any()
    main(["report", "--format", "html", "out"])
    page = capsys.readouterr().out
    assert page.count("<polyline") == 2 and ">pow</text>" in page


def test_chart_marks_the_blamed_column_and_falls_back_to_ascii():
    rows = [Point("add", 1e-3, 1e-4, 1e-4, 0)] * 4 + [Point("exp", 1e-3, float("inf"), 1.0, 1)]

    lines = chart_lines(rows, "ascii")

    assert "".join(lines).isascii()
    assert lines[1].index("!") == lines[3].index("^")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere.py:build"], "there is no file nowhere.py"),
        ([f"{SUBJECTS}/decoder.py"], "name the function"),
        ([f"{SUBJECTS}/decoder.py:make"], "has no function `make`; it has build"),
        (["junk.onnx"], "not a whole ONNX model"),
        (["junk.bin"], "neither an ONNX model nor"),
        (["org/model"], "did you mean hf:org/model?"),
        (["."], "it has no config.json"),
        ([DECODER, "--input", "missing.npz"], "there is no input file"),
        ([DECODER, "--input", "junk.npz"], "cannot read arrays"),
        ([DECODER, "--input", "named.npz"], "has `words`, and the model takes tokens"),
        ([DECODER, "--input", "floats.npy"], "fails on its input (float32[3])"),
        ([DECODER, "--tolerance", "nan"], "must be a number from 0 up"),
        ([DECODER, "--graphs", "2"], "--graphs is for a ggml program"),
        (["--graphs", "0", "--", "true"], "a whole one from 1 up"),
        ([DECODER, "--candidate", "fp16"], "choose from float16"),
        (["--candidate", "BLAS", "--", "true"], "without computing a ggml graph"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause(compare, tmp_path, arguments, cause):
    for name in ("junk.onnx", "junk.bin", "junk.npz"):
        (tmp_path / name).write_text("This is no model, and no array either.")
    np.savez("named.npz", words=np.zeros((1, 3), int))
    np.save("floats.npy", np.zeros(3))

    status, said = compare("--candidate", "float16", *arguments)

    report = json.loads((tmp_path / "out/report.json").read_text())
    assert status == report["outcome"]["status"] == 2
    assert cause in said and report["environment"]["internal_error"] is None
    assert {check["state"] for check in report["checks"]} == {"skipped"}


@pytest.mark.parametrize("package", ["numpy", "torch", "paddle"])
def test_missing_package_comes_with_its_install_command(tmp_path, package):
    hide = f"import sys; sys.modules[{package!r}] = sys.modules['torch'] = None"
    command = f"{hide}; from firstfault.cli import main; sys.exit(main())"

    (tmp_path / "model.py").write_text(f"import {package}")
    arguments = ["compare", "model.py:build", "--candidate", "float16"]

    run = execute([sys.executable, "-c", command, *arguments], tmp_path)

    assert run.status == 2 and f"pip install {package}" in run.stderr


def test_other_commands_do_not_load_it(tmp_path):
    probe = "import sys, firstfault.cli.compare; print(*sys.modules)"

    loaded = execute([sys.executable, "-c", probe], tmp_path).stdout.split()

    assert "firstfault.cli.compare" in loaded
    assert not {"firstfault.compare", "numpy", "torch"} & set(loaded)


def test_input_files_are_compared_and_the_worst_is_named(compare):
    _, (x,) = subjects("precisions").softmax_by_hand(fixed=False)
    with open("subject.py", "w") as file:
        file.write("from support.comparing import subjects\n")
        file.write("build = lambda: subjects('precisions').softmax_by_hand(False)")
    np.save("quiet.npy", x.double().numpy() / 10)
    torch.save((x,), "loud.pt")

    status, said = compare(
        "subject.py:build", "--candidate", "float16", "--input", "quiet.npy", "--input", "loud.pt"
    )

    assert status == 1 and "The worst of 2 inputs is loud.pt" in said


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"),
    [(44_100, 2, "FLOAT"), (8_000, 1, "PCM_U8"), (48_000, 6, "PCM_24")],
)
def test_any_wav_gives_the_same_sound(tmp_path, rate, channels, subtype):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.tile(tone(rate)[:, None], channels), rate, subtype)

    samples = input_files.read_sound(tmp_path / "a.wav", 16_000)

    assert np.abs(samples - tone(16_000))[100:-100].max() < 0.02


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("Grüße\r\naus Köln\r\n".encode(encoding))

    assert input_files.read_text(tmp_path / "a.txt") == "Grüße\naus Köln"


def test_model_folder_gets_an_input_and_its_overflow_is_found(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=99, **sizes))
    model.save_pretrained(tmp_path / "sound")
    model.encoder.block[1].layer[1].DenseReluDense.wo.weight.data[3:5] = torch.tensor(
        [[5e3], [4e4]]
    )
    model.save_pretrained(tmp_path / "loud")

    finding = the_fault(tmp_path / "loud", "float16")

    assert finding.module == "encoder.block.1.layer.1.DenseReluDense.wo"
    assert (finding.rule, finding.fix.verified) == ("divergence/overflow", True)
    assert_silent(tmp_path / "sound", "float16")
