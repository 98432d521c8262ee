"""What a checkpoint holds is enough to go on to the same bits, with `firstfault.restore`."""

import csv
import json
import re
import textwrap

import pytest
from safetensors import safe_open
from safetensors.torch import load_file
from support.harness import warm_plain, warm_watch

# Every kind of state, and random numbers drawn before, in and after each epoch's loop.
TRAINS = """
import copy, os, random, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Sequential):
    calls = 0
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
        self.register_buffer("mix", torch.eye(8).to_sparse())
        self.register_buffer("codes", torch.zeros(3, dtype=torch.uint16))
    def forward(self, x):
        self.calls += 1
        return self.mix @ super().forward(x) * (1 + 1 / self.calls)
    def get_extra_state(self):
        print("asked", random.random())
        return {{"calls": np.array([self.calls])}}
    def set_extra_state(self, state):
        self.calls = int(state["calls"][0])

class Curriculum:
    level = 1.0
    def __init__(self):
        self.rng = np.random.default_rng(1)
    def state_dict(self):
        return {{"level": self.level, "report": lambda: None}}
    def load_state_dict(self, state):
        self.level = state["level"]

def main():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    x = torch.randn(32, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    own = torch.Generator().manual_seed(1)
    loaders = {{"train": DataLoader(data, 8, shuffle=True, generator=own), "test": DataLoader(x[:8], 8)}}
    net, gain, curriculum = Net(), torch.ones(1, requires_grad=True), Curriculum()
    average, shadow = copy.deepcopy(net).requires_grad_(False), [p.detach().clone() for p in net.parameters()]
    optimizers = [torch.optim.Adam(net.parameters(), 0.05), torch.optim.SGD([gain], 0.01, momentum=0.9)]
    by_epoch = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda epoch: np.float64(0.5) ** epoch)
    by_step = torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9)
    scaler, start = torch.amp.GradScaler("cpu", growth_interval=3), 0
    if {folder!r}:
        import firstfault
        start = firstfault.restore({folder!r}, net=net, gain=gain, curriculum=curriculum, average=average, shadow=shadow,
                                   optimizers=optimizers, by_epoch=by_epoch, by_step=by_step, scaler=scaler).epochs
    for epoch in range(start, {epochs}):
        noise = random.random() * torch.rand(()) * np.random.rand()
        for inputs, targets in loaders["train"]:
            net.zero_grad(); gain.grad = None
            loss = (gain * net(inputs + noise * curriculum.rng.random()) - curriculum.level * targets).square().mean()
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update(); by_step.step()
            for kept, live in zip(shadow, net.parameters()):
                kept.lerp_(live.detach(), 0.1)
        {validating}
        with torch.no_grad():
            for inputs in loaders["test"]:
                curriculum.level *= 1 + 0.1 * random.random() + 0.01 * net(inputs).mean().item()
            for kept, live in zip(average.parameters(), net.parameters()):
                kept.lerp_(live, 0.5)
        by_epoch.step()
    print("end", [t.sum().item() for t in (net[0].weight, average[0].weight, shadow[0], gain)], scaler.get_scale())
    with torch.no_grad():
        net[0].weight.mul_({epochs} < 4)  # As pruning would, after the training.

main()
"""
SAVING = ("--checkpoint-dir", "saved")


def trains(folder=None, epochs=4, validating=""):
    return TRAINS.format(folder=folder, epochs=epochs, validating=validating)


def end_of(run):
    assert run.status == 0, run.stderr
    return run.stdout[run.stdout.index("end") :]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def summary(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def keys(file):
    with safe_open(file, "pt") as tensors:
        return set(tensors.keys())


def printed_lines(finding):
    return textwrap.dedent(finding["saved"].partition("\n")[2])


def test_requeued_job_ends_with_the_bits_of_the_whole_run(tmp_path):
    whole, saved = warm_plain(tmp_path, trains()), tmp_path / "saved"

    def attempt(out, program):
        return warm_watch(tmp_path, program, *SAVING, "--out", out)

    killed = attempt("first", trains("saved", validating="epoch == 1 and os.kill(os.getpid(), 9)"))
    assert (killed.stdout, names(saved)) == ("", ["draft-epoch-0002", "epoch-0001"])
    attempt("second", trains("saved", epochs=3))
    last = attempt("out", trains("saved"))

    assert (end_of(last), last.alarms) == (whole.stdout, [])
    assert end_of(warm_plain(tmp_path, trains("saved/epoch-0001"))) == whole.stdout
    assert load_file(saved / "epoch-0004/model.safetensors")["0.weight"].any()
    records = summary(saved / "epoch-0004")["objects"]
    assert {"optimizers_0", "optimizers_1"} <= {record["names"][0] for record in records}
    counts = [summary(saved / f"epoch-000{n}") for n in (1, 2, 3, 4)]
    assert [(s["attempt"], s["epochs"], s["updates"]) for s in counts] == [
        *((1, 1, 8), (2, 2, 16), (2, 3, 24), (3, 4, 32))
    ]
    with open(tmp_path / "out/metrics.csv") as file:
        assert {row["epoch"] for row in csv.DictReader(file)} == {"3"}


LOOPS = """
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
torch.manual_seed(0)
x = torch.randn(16, 4)
model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2)))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

def run(loader, trains):
    for batch in loader:
        with torch.set_grad_enabled(trains):
            loss = (model(batch) - 1).square().mean()
        if trains:
            optimizer.zero_grad(); loss.backward(); optimizer.step()
{loop}
print("end", list(model.parameters())[0].sum().item())
"""
RESTORE = "import firstfault; done = firstfault.restore({!r}, model=model, optimizer=optimizer, scheduler=scheduler)"
SHAPES = {
    "phases": """
loaders = {True: DataLoader(x, 4, shuffle=True), False: DataLoader(x[:8], 4)}
start = 0  # done.epochs
for epoch in range(start, 3):
    for trains in (True, False):
        run(loaders[trains], trains)
    scheduler.step()
""",
    "killed at the top": """
loader = DataLoader(x, 4, shuffle=True)
start = 0  # done.epochs
for epoch in range(start, 4):
    if epoch == 3:
        print("end", list(model.parameters())[0].sum().item(), flush=True)
        import os; os._exit(0)
    x.normal_()
    run(loader, True)
    scheduler.step()
""",
    "new loaders": """
start = 0  # done.epochs
for epoch in range(start, 3):
    run(DataLoader(Subset(x, torch.randperm(16)[:12].tolist()), 4), True)
    run(DataLoader(x, 8), False)
    scheduler.step()
""",
    "persistent workers": """
loader = DataLoader(x, 4, shuffle=True, num_workers=1, persistent_workers=True)
start = 0  # done.epochs
for epoch in range(start, 3):
    run(loader, True)
    scheduler.step()
""",
    "by step": """
start = 0  # done.updates
for step in range(start, 6):
    run([torch.randn(4, 4)], True)
    scheduler.step()
""",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_other_loops_resume_to_the_same_bits(tmp_path, shape):
    every, entry = ("2", "step-000002") if shape == "by step" else ("epoch", "epoch-0002")
    program = LOOPS.format(loop=SHAPES[shape])

    whole = warm_watch(tmp_path, program, *SAVING, "--checkpoint-every", every)
    resuming = program.replace("start = 0  # ", RESTORE.format(f"saved/{entry}") + "; start = ")

    assert end_of(warm_plain(tmp_path, resuming)) == whole.stdout
    assert len(names(tmp_path / "saved")) == 3


ADAPTS = """
import os, torch
from torch import nn
torch.manual_seed({seed})
base = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).requires_grad_(False)
if not os.path.exists("base.pt"):
    torch.save(base[0].state_dict(), "base.pt")
{loading}
model = nn.Sequential(base, nn.Linear(512, 1))
optimizer = torch.optim.Adam(model[1].parameters())
{restoring}
for step in range({steps}):
    optimizer.zero_grad(); model(torch.randn(2, 512)).square().mean().backward(); optimizer.step()
print("end", [p.sum().item() for p in model.parameters()])
"""


def test_adapter_is_saved_with_only_the_frozen_part_that_no_file_holds(tmp_path):
    loading = 'base[0].load_state_dict(torch.load("base.pt"))'
    restoring = 'import firstfault; firstfault.restore("saved", model=model, optimizer=optimizer)'
    first = ADAPTS.format(seed=0, loading=loading, restoring="", steps=2)

    whole = warm_watch(tmp_path, first, *SAVING, "--checkpoint-every", "1")
    resumed, without_base = (
        warm_plain(tmp_path, ADAPTS.format(seed=1, loading=line, restoring=restoring, steps=0))
        for line in (loading, "")
    )

    frozen = [tmp_path / f"saved/step-00000{n}/model.frozen.safetensors" for n in (1, 2)]
    assert keys(tmp_path / "saved/step-000002/model.safetensors") == {"1.weight", "1.bias"}
    assert keys(frozen[0]) == {"0.1.weight", "0.1.bias"} and frozen[0].samefile(frozen[1])
    assert end_of(resumed) == whole.stdout
    assert "the frozen `0.0.weight` differs" in without_base.stderr


SWEEP = """
import copy, random, threading, warnings, torch
from torch import nn

class Odd(nn.Linear):
    def get_extra_state(self):
        print(random.random(), torch.rand(1)), warnings.warn("asked")
        return {"lock": threading.Lock(), "count": 3}
    def set_extra_state(self, state):
        pass

torch.manual_seed(0), random.seed(0)
ruined = nn.Linear(4, 1)
nn.init.constant_(ruined.weight, float("nan"))
results = [nn.Linear(4, 1) for _ in range(20)]
teacher, G, D = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), Odd(4, 1)
G_ema = copy.deepcopy(G).requires_grad_(False)
opt_g, opt_d = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for step in range(4):
    x = torch.randn(8, 4) * (step != 3)
    opt_g.zero_grad(), opt_d.zero_grad()
    D(G(teacher(x / x.norm()))).square().mean().backward()
    opt_g.step(), opt_d.step()
    for kept, live in zip(G_ema.parameters(), G.parameters()):
        kept.lerp_(live.detach(), 0.1)
"""


def test_last_clean_state_holds_what_the_training_needs_and_names_what_it_lacks(tmp_path):
    run = warm_watch(tmp_path, SWEEP, "--on-fault", "stop")

    stored = summary(tmp_path / "out/last-clean")["objects"]
    assert {record["names"][0] for record in stored} == {
        *("G", "D", "G_ema", "teacher", "opt_g", "opt_d")
    }
    assert "without `D._extra_state.lock`" in run.finding["saved"]
    assert run.stdout == "" and "asked" not in run.stderr
    showing = "\nprint('end', G[1].running_mean, G_ema[0].weight, opt_g.state_dict()['state'][0])"
    expected = warm_plain(tmp_path, SWEEP.replace("range(4)", "range(3)") + showing)
    loading = SWEEP.replace("range(4)", "range(0)") + printed_lines(run.finding) + showing
    assert end_of(warm_plain(tmp_path, loading)) == expected.stdout


LIBRARIES = """
import os, firstfault, lightning, torch, transformers
from torch import nn
from torch.utils.data import DataLoader

def spoils(count):
    return count == 6 and "SPOIL" in os.environ

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    def training_step(self, batch, index):
        return (self.layers(batch).square().mean() * (not spoils(self.global_step))).sqrt()
    def validation_step(self, batch, index):
        self.layers(batch + torch.randn(4))
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
    def train_dataloader(self):
        return DataLoader(x, 4, shuffle=True)
    def val_dataloader(self):
        return DataLoader(x[:4], 4)

class Plain(nn.Sequential):
    _keys_to_ignore_on_save = None
    def forward(self, x):
        loss = super().forward(x).square().mean() * (not spoils(trainer.state.global_step))
        return {"loss": loss.sqrt()}

def build(name):
    global model, trainer, x, library
    library = name
    transformers.set_seed(0)
    x = torch.randn(16, 4)
    if library == "lightning":
        model = Lit()
        trainer = lightning.Trainer(max_epochs=3, gradient_clip_val=0.01, logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    else:
        model = Plain(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        settings = transformers.TrainingArguments("hf", per_device_train_batch_size=4, learning_rate=0.1, max_grad_norm=0.01, use_cpu=True, disable_tqdm=True, save_strategy="no")
        trainer = transformers.Trainer(model, settings, train_dataset=[{"x": row} for row in x])

def show(name):
    steps = trainer.global_step if library == "lightning" else trainer.state.global_step
    print("end", name, steps, [p.sum().item() for p in model.parameters()])
"""


STARTS = {"lightning": "trainer.fit(model)", "transformers": "trainer.train()"}


def test_printed_lines_resume_a_trainer(tmp_path):
    trying = "build({!r})\ntry: {}\nexcept firstfault.FaultError: pass\n"
    program = LIBRARIES + "".join(trying.format(*pair) for pair in STARTS.items())

    run = warm_watch(tmp_path, program, *SAVING, "--on-fault", "stop", SPOIL="1")
    resuming, epochs = LIBRARIES, names(tmp_path / "saved")
    for library, finding, epoch in zip(STARTS, run.alarms, epochs, strict=True):
        lines = printed_lines(finding)
        from_epoch = re.sub("out/last-clean(-2)?", f"saved/{epoch}", lines)
        for name, job in {"whole": STARTS[library], "epoch": from_epoch, "fault": lines}.items():
            resuming += f"build({library!r})\n{job}\nshow('{library}_{name}')\n"
    after = warm_plain(tmp_path, resuming)

    assert after.status == 0, after.stderr
    ends = dict(re.findall(r"^end (\w+) (.*)", after.stdout, re.MULTILINE))
    for library in STARTS:
        assert ends[f"{library}_epoch"] == ends[f"{library}_whole"]
        assert ends[f"{library}_fault"].startswith("12 ") and "nan" not in ends[f"{library}_fault"]
    with open(tmp_path / "out/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["step"] == "0"]
    assert [float(row["gradient_norm"]) for row in rows] == pytest.approx([0.01, 0.01], rel=1e-3)
    assert all(float(row["gradient_norm_before_clipping"]) > 0.1 for row in rows)


TRIALS = """
import gc, random, weakref, torch
from torch import nn
gc.disable()
torch.manual_seed(0), random.seed(0)
kept = []

def trial(number):
    model = nn.Linear(4, 2 + number)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(6):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)).square().mean() * (step != 4 or number == 1)).sqrt().backward()
        optimizer.step(), scheduler.step()
    if number < 2:
        kept.append((model, optimizer, scheduler))
    return weakref.ref(model)

print([trial(number)() is None for number in range(3)], torch.rand(1), random.random())
"""


def test_each_bad_trial_saves_its_own_state_and_leaves_no_trace(tmp_path):
    run = warm_watch(tmp_path, TRIALS, "--on-fault", "continue")

    assert run.stdout == warm_plain(tmp_path, TRIALS).stdout
    for entry, outputs in (("last-clean", 2), ("last-clean-2", 4)):
        stored = summary(tmp_path / "out" / entry)["objects"]
        assert [record["names"][0] for record in stored] == ["model", "optimizer", "scheduler"]
        bias = load_file(tmp_path / "out" / entry / "model.safetensors")["bias"]
        assert bias.isfinite().sum() == outputs
