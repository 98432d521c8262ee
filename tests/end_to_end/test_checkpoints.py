"""--checkpoint-dir saves the state of a program that knows nothing of it."""

import json
import signal

import pytest
from support.harness import (
    PROGRAMS,
    assert_left_alone,
    firstfault,
    place,
    warm_plain,
    warm_watch,
)

TIED = """
    import random, numpy as np, torch
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    first = 0
    {before}
    for step in range(first, 12):
        {during}
        optimizer.zero_grad()
        (model(torch.randint(9, (8,))).square().mean() * random.random() * np.random.rand()).backward()
        optimizer.step()
    print(model[0].weight.tolist(), model[1].running_mean.tolist())
"""
RESUME = """from safetensors.torch import load_file
    model.load_state_dict(load_file("saved/{entry}/model.safetensors"))
    state = torch.load("saved/{entry}/state.pt")
    optimizer.load_state_dict(state["optimizers"][0])
    torch.set_rng_state(state["torch_rng"])
    random.setstate(state["python_rng"])
    np.random.set_state(state["numpy_rng"])
    first = {first}"""
EVERY_4 = ["--checkpoint-dir", "saved", "--checkpoint-every", "4"]

IN_A_FUNCTION = """
    import lightning, torch
    from accelerate import Accelerator
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def with_lightning(model, loader):
        trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, val_check_interval=2)
        trainer.fit(model, loader, DataLoader(torch.randn(8, 4), batch_size=4))

    def with_accelerate(model, loader):
        optimizer, loader = Accelerator(cpu=True).prepare(model.configure_optimizers(), loader)
        for epoch in range(3):
            for batch in loader:
                optimizer.zero_grad()
                model.training_step(batch, 0).backward()
                optimizer.step()

    with_{library}(Model(), DataLoader(torch.randn(20, 4), batch_size=4))
"""


def entries(folder):
    return sorted(path.name for path in (folder / "saved").iterdir() if path.name[0] != ".")


def resumed(folder, entry, first):
    return warm_plain(
        folder, TIED.format(before=RESUME.format(entry=entry, first=first), during="")
    ).stdout


def test_each_epoch_is_saved_and_the_program_keeps_its_bits(tmp_path):
    options = ["--checkpoint-dir", "saved", "--checkpoint-every", "epoch", "--keep", "10"]

    run = assert_left_alone(tmp_path, PROGRAMS / "healthy/gradient_accumulation.py", *options)

    assert entries(run.folder) == [f"epoch-000{number}" for number in range(1, 7)]


@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_epoch_of_a_library_ends_after_its_last_update(tmp_path, library):
    warm_watch(tmp_path, IN_A_FUNCTION.format(library=library), "--checkpoint-dir", "saved")

    summaries = [
        json.loads((tmp_path / "saved" / e / "checkpoint.json").read_text())
        for e in entries(tmp_path)
    ]
    assert [(s["updates"], s["weights"]) for s in summaries] == [
        (n, ["model.safetensors"]) for n in (5, 10, 15)
    ]


def test_run_resumes_to_the_same_bits_after_a_kill_during_a_save(tmp_path):
    dies = "if step == 11: import os; os.fsync = lambda file: os.kill(os.getpid(), 9)"
    expected = warm_plain(tmp_path, TIED.format(before="", during="")).stdout

    run = warm_watch(tmp_path, TIED.format(before="", during=dies), *EVERY_4, "--keep", "1")

    assert (run.status, entries(tmp_path)) == (-signal.SIGKILL, ["step-000008"])
    assert resumed(tmp_path, "step-000008", 8) == expected


def test_full_disk_costs_a_warning_and_no_older_checkpoint(tmp_path):
    limit = (
        "if step == 6: import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))"
    )

    run = warm_watch(tmp_path, TIED.format(before="", during=limit), *EVERY_4, "--keep", "1")

    assert (run.status, [path.name for path in (tmp_path / "saved").iterdir()]) == (
        0,
        ["step-000004"],
    )
    assert "warning: the checkpoint step-000008 was not saved" in run.stderr
    assert resumed(tmp_path, "step-000004", 4) == run.stdout


def test_stored_checkpoint_of_format_1_resumes(tmp_path):
    (tmp_path / "saved").symlink_to(PROGRAMS.parent / "formats")
    loads = (
        RESUME.format(entry="checkpoint-1", first=12)
        + "; print(state['optimizers'][0]['state'][0]['step'])"
    )

    run = warm_plain(tmp_path, TIED.format(before=loads, during=""))

    assert run.stdout.startswith("tensor(4.)\n"), run.stderr


def test_run_without_a_loader_says_that_it_saw_no_epoch(tmp_path):
    run = warm_watch(tmp_path, PROGRAMS / "forward/fixed.py", "--checkpoint-dir", "saved")

    assert "no whole pass over a training DataLoader was seen" in run.stderr


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--checkpoint-dir", "train.py"], "choose another --checkpoint-dir"),
        (["--checkpoint-dir", "new", "--keep", "0"], "not a whole number above 0"),
        (["--checkpoint-every", "epoch"], "need --checkpoint-dir"),
    ],
)
def test_mistake_is_refused_before_the_run(tmp_path, options, complaint):
    run = firstfault(place(tmp_path, "print('ran')"), "run", *options, "train.py")

    assert (run.status, run.stdout) == (2, "")
    assert complaint in run.stderr
