"""`firstfault.restore` on the stored checkpoints, and on what does not fit them."""

import io
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support.harness import ROOT
from torch import nn

import firstfault
from firstfault.compare.input_files import read_arrays
from firstfault.frameworks.torch.base.stored_tensors import loaded, write_state
from firstfault.storage.checkpoint_folder import SUMMARY, CheckpointFolder, latest, summary_writer
from firstfault.storage.tensor_file import DTYPES, read_tensors

FORMATS = ROOT / "tests/formats"
STORED = FORMATS / "checkpoint-3"


@pytest.fixture(autouse=True)
def own_random_state():
    with torch.random.fork_rng():
        yield


def training(outputs=1, kind=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, outputs))
    model.register_buffer("edges", torch.zeros(2, 2).to_sparse())
    optimizer = kind(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.filterwarnings("ignore:.*also holds average")
def test_format_3_fills_objects_and_parts_of_models():
    objects, head = training(), nn.Linear(3, 1)
    weights = safetensors.torch.load_file(STORED / "model.safetensors")

    done = firstfault.restore(STORED, head=head, **objects)

    assert (done.epochs, done.updates) == (2, 4)
    assert objects["model"][0].weight.equal(weights["0.weight"]) and head.bias.equal(
        weights["1.bias"]
    )
    assert objects["model"].edges.to_dense().equal(torch.eye(2))
    assert (
        objects["optimizer"].param_groups[0]["lr"] == objects["scheduler"].get_last_lr()[0] == 0.025
    )
    assert torch.get_rng_state().equal(torch.load(STORED / "state.pt")["torch_rng"])


def test_resuming_without_a_saved_object_is_warned_of():
    with pytest.warns(UserWarning, match="also holds average, which") as caught:
        firstfault.restore(STORED, **training())

    assert caught[0].filename == __file__


def test_format_1_takes_any_names():
    net = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))
    net[2].weight = net[0].weight
    adam = torch.optim.Adam(net.parameters())

    done = firstfault.restore(FORMATS / "checkpoint-1", net=net, adam=adam)

    assert done == (0, 4)
    assert net[1].num_batches_tracked == adam.state[net[0].weight]["step"] == 4


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"avarage": nn.Linear(1, 1)}, "nothing named `avarage`; it holds .*average"),
        ({"average": training(outputs=2)["model"]}, r"average.1.weight.* \[2, 3\], and \[1, 3\]"),
        ({"average": nn.Linear(4, 3)}, "`average` does not fit .* it lacks `0."),
        ({"average": 3}, "is a model in .* the one given is of the type int"),
        ({"optimizer": training(kind=torch.optim.SGD)["optimizer"]}, "class is SGD, and Adam"),
        ({"optimizer": training(outputs=2)["optimizer"]}, "other shapes"),
        ({"optimizer": torch.optim.Adam(nn.Linear(4, 3).parameters())}, r"groups have \[2\]"),
    ],
)
def test_what_does_not_fit_is_named_before_anything_changes(wrong, complaint):
    objects = training()
    weight, random_state = objects["model"][0].weight.clone(), torch.get_rng_state()

    with pytest.raises(ValueError, match=complaint):
        firstfault.restore(STORED, **objects | wrong)

    assert objects["model"][0].weight.equal(weight) and torch.get_rng_state().equal(random_state)


@pytest.mark.parametrize(
    ("file", "contents", "complaint"),
    [
        ("model.safetensors", b"", "model.safetensors cannot be read"),
        ("state.pt", b"PK", "state.pt cannot be read"),
        (SUMMARY, b'{"format": 99}', "has format 99"),
        (SUMMARY, b'{"format": 3}', "`updates` is missing"),
    ],
)
def test_damaged_file_is_named(tmp_path, file, contents, complaint):
    (shutil.copytree(STORED, tmp_path / "entry") / file).write_bytes(contents)

    with pytest.raises(ValueError, match=complaint):
        firstfault.restore(tmp_path / "entry", **training())


def test_loading_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Call(), shutil.copytree(STORED, tmp_path / "entry") / "scheduler.pt")

    with pytest.raises(ValueError, match="could run code"):
        firstfault.restore(tmp_path / "entry", **training())

    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "complaint"), [("", "holds no checkpoint"), ("x", "not a folder")]
)
def test_wrong_folder_is_named(tmp_path, name, complaint):
    with pytest.raises(FileNotFoundError, match=complaint):
        firstfault.restore(tmp_path / name)


def test_later_attempt_replaces_and_deletes_nothing_and_is_the_latest(tmp_path):
    fields = json.loads((STORED / SUMMARY).read_text())

    for attempt, epochs in ((1, 3), (2, 2)):
        folder = CheckpointFolder(str(tmp_path), keep=3 if attempt == 1 else 1)
        for epoch in range(1, epochs + 1):
            summary = summary_writer(fields | {"attempt": attempt, "updates": epoch})
            folder.add(f"epoch-{epoch:04d}", {SUMMARY: summary})

    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["epoch-0001", "epoch-0002", "epoch-0002.2", "epoch-0003"]
    assert latest(str(tmp_path)) == str(tmp_path / "epoch-0002.2")


@pytest.mark.parametrize("name", DTYPES)
def test_every_type_agrees_with_the_safetensors_library(tmp_path, name):
    codes = (torch.arange(256) % (2 if name == "bool" else 256)).to(torch.uint8)
    tensor, file = codes.view(getattr(torch, name)).reshape(2, -1), tmp_path / "x.safetensors"

    write_state({"x": tensor}, ours := io.BytesIO())
    file.write_bytes(ours.getvalue())
    theirs = safetensors.torch.save({"x": tensor})

    for copy in (safetensors.torch.load_file(file)["x"], loaded(read_tensors(theirs)["x"])):
        assert copy.dtype == tensor.dtype and copy.view(torch.uint8).equal(tensor.view(torch.uint8))
    array = read_arrays(file)["x"]
    if name == "float4_e2m1fn_x2":  # PyTorch cannot convert it.
        assert array[0, :32:2].tolist() == [
            s * n for s in (1, -1) for n in (0, 0.5, 1, 1.5, 2, 3, 4, 6)
        ]
    else:
        is_narrow = name.startswith(("float8", "bfloat"))
        np.testing.assert_array_equal(array, (tensor.float() if is_narrow else tensor).numpy())
