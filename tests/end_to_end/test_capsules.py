"""`firstfault replay`, on the stored capsule of each format and on damaged copies of it."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.harness import ROOT, execute, firstfault, warm_python, warm_watch

from firstfault.errors import UsageError
from firstfault.frameworks.torch.capsule import program
from firstfault.storage.capsule_folder import FORMAT, LARGEST_TENSOR_BYTES, Step, read_capsule
from firstfault.storage.tensor_file import read_tensors

STORED = ROOT / "tests/formats/capsule-1"
TENSORS = (STORED / "tensors.safetensors").read_bytes()


@pytest.fixture
def capsule(tmp_path):
    return shutil.copytree(STORED, tmp_path / "une capsule é")


def change(capsule, edit):
    manifest = json.loads((capsule / "capsule.json").read_text())
    edit(manifest)
    (capsule / "capsule.json").write_text(json.dumps(manifest))


def replay(capsule):
    return firstfault(capsule.parent, "replay", "--out", "out", capsule)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_capsule_reproduces_and_none_of_its_code_runs(tmp_path, version):
    capsule = shutil.copytree(ROOT / f"tests/formats/capsule-{version}", tmp_path / "capsule")
    for name in ("repro.py", "torch.py", "json.py", "sitecustomize.py"):
        (capsule / name).write_text("open('ran', 'w')")

    run = execute(["firstfault", "replay", "--out", "out", "."], capsule)

    assert (run.status, run.report["command"]) == (1, "replay")
    assert (run.finding["reproduced"], run.finding["op"]) == (True, "acos")
    assert run.finding["evidence"]["replay"]["path" if version == 1 else "now"]
    assert not (capsule / "ran").exists()


def test_fault_that_is_gone_is_said_not_to_reproduce(capsule):
    def make_harmless(manifest):
        for steps in (manifest["path"], manifest["smallest"]):
            steps[-1] |= {"op": "aten.ones_like.default", "args": steps[-1]["args"][:1]}

    change(capsule, make_harmless)

    run = replay(capsule)

    assert (run.status, run.alarms, run.report["findings"][0]["reproduced"]) == (0, [], False)
    assert "did not reproduce" in run.stderr


def test_operation_that_touches_a_file_is_refused(capsule):
    step = {"op": "aten.from_file.default", "args": ["made", True, 8], "kwargs": {}, "results": []}
    change(capsule, lambda manifest: manifest["path"].insert(0, step))

    run = replay(capsule)

    assert run.status == 2
    assert "`aten.from_file.default` does more than compute on tensors" in run.stderr
    assert not (capsule.parent / "made").exists()


@pytest.mark.parametrize(
    "op",
    [
        *("aten.save.default", "aten._print.default", "aten.manual_seed.default"),
        *("aten.set_.source_Storage", "aten.as_strided.default", "aten._unsafe_index.Tensor"),
        *("prims.add.default", "aten.__class__.default", "aten.name.default", "aten.add.nothing"),
    ],
)
def test_only_computations_are_admitted(op):
    with pytest.raises(program.Refused):
        program.run([Step(op, [], {}, [])], {}, "cpu")


@pytest.mark.parametrize("argument", [{"dtype": "load"}, {"tensor": "t9"}, {"eval": "1"}, {}])
def test_only_tensors_numbers_and_types_are_arguments(argument):
    with pytest.raises(program.Refused):
        program.run([Step("aten.neg.default", [argument], {}, [])], {}, "cpu")


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def flip_last_bit(folder):
    (folder / "tensors.safetensors").write_bytes(TENSORS[:-1] + bytes([TENSORS[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (cut("capsule.json"), "capsule.json is cut short"),
        (cut("tensors.safetensors"), "tensors.safetensors is cut short"),
        (flip_last_bit, "checksum differs"),
        (lambda folder: (folder / "tensors.safetensors").unlink(), "No such file"),
        (lambda folder: change(folder, lambda m: m.update(format=3)), "reads up to 2; upgrade"),
        (lambda folder: change(folder, lambda m: m.pop("path")), "`path` is missing"),
        (lambda folder: change(folder, lambda m: m.update(framework="other")), "is for other"),
    ],
)
def test_damaged_or_newer_capsule_gets_one_clear_line(capsule, damage, words):
    damage(capsule)

    run = replay(capsule)

    assert (run.status, run.stderr.count("\n")) == (2, 1)
    assert words in run.stderr


def test_manifest_as_windows_saves_it_reads_the_same(capsule):
    text = (capsule / "capsule.json").read_text().replace("\n", "\r\n")
    (capsule / "capsule.json").write_bytes(text.encode("utf-8-sig"))

    assert read_capsule(capsule) == read_capsule(STORED)
    with pytest.raises(UsageError, match="cannot read"):
        read_capsule(capsule / "missing")


def test_tensors_read_as_the_safetensors_library_reads_them():
    expected = load_file(STORED / "tensors.safetensors")

    for name, stored in read_tensors(TENSORS).items():
        tensor = expected.pop(name)
        assert (stored.shape, getattr(torch, stored.dtype)) == (tensor.shape, tensor.dtype)
        assert stored.data == tensor.numpy().tobytes()
    assert not expected


@given(st.integers(0, int.from_bytes(TENSORS[:8], "little")), st.binary(min_size=1, max_size=3))
def test_any_damage_to_the_header_is_a_value_error_or_harmless(at, noise):
    try:
        tensors = read_tensors(TENSORS[:at] + noise + TENSORS[at + len(noise) :])
    except ValueError:
        return
    assert sum(len(stored.data) for stored in tensors.values()) < len(TENSORS)


def test_large_operands_are_cut_down_to_the_element_that_fails(tmp_path):
    source = """
        import torch
        weight = torch.ones(3000, 3000, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        shift = torch.zeros(3000, 3000)
        shift[17, 29] = 3
        (weight - shift).sqrt().sum().backward()
        optimizer.step()
    """

    capsule = tmp_path / "out" / warm_watch(tmp_path, source).finding["capsule"]

    assert LARGEST_TENSOR_BYTES < 4 * 3000**2
    assert sum(path.stat().st_size for path in capsule.iterdir()) < 10_000
    assert "torch.tensor([-2.0]" in (capsule / "repro.py").read_text()
    assert execute([warm_python(), "repro.py"], capsule).stdout == "tensor([nan])\n"
