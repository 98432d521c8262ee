"""After a fault the program goes on: to its own recovery, or to the next trial of its sweep."""

import pytest
from support.harness import STOPPED, assert_ends_as_alone, warm_plain, warm_watch, watch

HEAD = """\
import copy, torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(64, 4)
y = 10 * x.sum(1, keepdim=True)
def fresh():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
def step(model, optimizer, inputs=x):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), y)
    loss.backward()
    optimizer.step()
    return loss.item()
def train(rate, model=None, steps=12):
    model = model or fresh()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    return [step(model, optimizer) for _ in range(steps)][-1]
spoiled = x.clone()
spoiled[3, 1] = float("nan")
"""


def summary(run):
    return [(f["rule"], f["severity"], f["trial"]) for f in run.report["findings"]]


def test_long_sweep_pays_for_a_few_diagnoses_and_a_few_saves(tmp_path):
    run = warm_watch(tmp_path, HEAD + "print([train(5.0, steps=8) for _ in range(20)][-1])")

    diagnosed = [f["trial"] for f in run.alarms if f["rule"] == "nonfinite/explosion"]
    (rest,) = (f for f in run.alarms if f["rule"] == "nonfinite/unlocated")
    assert (run.status, diagnosed, rest["count"]) == (0, [0, 1, 2, 3, 7, 15], 14)
    assert sorted([*diagnosed, *rest["evidence"]["trials"]]) == list(range(20))
    assert len(list(tmp_path.glob("out/last-clean*"))) == 3


def test_run_that_stays_ruined_is_diagnosed_once_and_sends_nothing_more(tmp_path):
    source = """
import glob, json, os
def sent():
    events = json.loads(os.environ["FIRSTFAULT_RUN"])["events"]
    return sum(map(os.path.getsize, glob.glob(events + "/*")))
model, sizes = fresh(), []
average = copy.deepcopy(model)
optimizer = torch.optim.SGD(model.parameters(), 5.0)
for epoch in range(4):
    for _ in range(100):
        loss = step(model, optimizer)
    average.load_state_dict(model.state_dict())
    with torch.no_grad():
        print(loss, nn.functional.mse_loss(average(x), y).item())
    sizes.append(sent())
print(sizes[1] == sizes[3])
"""
    run = warm_watch(tmp_path, HEAD + source)

    assert summary(run) == [("nonfinite/explosion", "error", None)]
    assert run.stdout.splitlines()[-2:] == ["nan nan", "True"]


def test_next_fold_from_scratch_is_no_recovery(tmp_path):
    source = """
model = fresh()
optimizer = torch.optim.Adam(model.parameters())
for number in range(10):
    if not step(model, optimizer, spoiled if number == 4 else x) < 1e9:
        pass
for layer in model: layer.reset_parameters()
train(1e-3, model)
"""
    assert summary(warm_watch(tmp_path, HEAD + source)) == [("nonfinite/input", "error", 0)]


@pytest.mark.parametrize("by_hand", [False, True], ids=["optimizers", "by hand"])
def test_ruin_spreads_to_a_model_that_uses_it_and_not_to_one_beside_it(tmp_path, by_hand):
    source = f"""
first, user, other = fresh(), nn.Linear(1, 1), fresh()
optimizers = [torch.optim.SGD(m.parameters(), 1e-3) for m in (first, user, other) if not {by_hand}]
def update(loss, number):
    model = (first, user, other)[number]
    model.zero_grad()
    loss.backward()
    if optimizers:
        return optimizers[number].step()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 1e-3 * weight.grad
for number in range(12):
    update(first(spoiled if number == 3 else x).square().mean(), 0)
    update(user(first(x).detach()).square().mean(), 1)
    update((other(x) * (number != 8)).square().mean().sqrt(), 2)
print(other[0].bias)
"""
    run = assert_ends_as_alone(tmp_path, HEAD + source)

    assert [finding["rule"] for finding in run.alarms] == ["nonfinite/input", "nonfinite/backward"]


@pytest.mark.parametrize(
    ("steps", "is_empty", "severity"),
    [(3, "True", "error"), (30, "True", "error"), (30, "number % 10", "note")],
)
def test_loss_that_is_nan_at_every_step_is_an_error(tmp_path, steps, is_empty, severity):
    source = f"""
model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for number in range({steps}):
    optimizer.zero_grad()
    labels = torch.full((64,), -100) if {is_empty} else x[:, :3].argmax(1)
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()
"""
    first = warm_watch(tmp_path, HEAD + source).report["findings"][0]

    assert (first["rule"].partition("/")[0], first["severity"]) == ("nonfinite", severity)
    assert "-100" in first["cause"]


@pytest.mark.parametrize(
    ("kept", "severities"), [("0", ["error"]), ("60", []), ("60 * (number > 15)", [])]
)
def test_loss_that_is_empty_at_every_step_is_an_error(tmp_path, kept, severities):
    source = f"""
model = fresh()
optimizer = torch.optim.AdamW(model.parameters())
for number in range(20):
    optimizer.zero_grad()
    (model(x) - y)[:{kept}].square().sum().backward()
    optimizer.step()
"""
    assert [found["severity"] for found in warm_watch(tmp_path, HEAD + source).alarms] == severities


WAYS_TO_RUN_TRIALS = {
    "pool": "with multiprocessing.Pool(1) as pool: pool.map(train, RATES, chunksize=1)",
    "process executor": "with ProcessPoolExecutor(1) as pool: list(pool.map(train, RATES))",
    "thread executor": "with ThreadPoolExecutor(1) as pool: list(pool.map(train, RATES))",
    "child that never answers": (
        "queue = multiprocessing.Queue()\n"
        "multiprocessing.Process(target=lambda: queue.put(train(5.0))).start()\n"
        "queue.get()"
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN_TRIALS)
def test_stop_hangs_nobody(tmp_path, way):
    source = (
        "import multiprocessing\n"
        "from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor\n"
        f"{HEAD}RATES = [1e-3, 5.0, 1e-3]\n{WAYS_TO_RUN_TRIALS[way]}\nprint('not reached')"
    )

    # The interrupt that ends a wait goes to the launcher's own child.
    run = (watch if "child" in way else warm_watch)(tmp_path, source, "--on-fault", "stop")

    assert (run.status, run.stdout) == (STOPPED, "")
    assert "FaultError: " + run.finding["title"] in run.stderr
    assert run.finding["trial"] == (None if "child" in way else 1)


def test_program_that_goes_on_after_a_stopped_thread_ends_as_stopped(tmp_path):
    source = """
import threading
(thread := threading.Thread(target=train, args=(5.0,))).start()
thread.join()
print("done")
"""
    run = warm_watch(tmp_path, HEAD + source, "--on-fault", "stop")

    assert (run.status, run.stdout) == (STOPPED, "done\n")


@pytest.mark.parametrize(("killer", "status"), [("os.kill(child.pid, 9)", 1), ("child.kill()", 0)])
def test_training_child_that_is_killed_fails_the_gate(tmp_path, killer, status):
    source = f"""
import multiprocessing, os, time
has_trained = multiprocessing.Event()
child = multiprocessing.Process(target=lambda: (train(1e-3), has_trained.set(), time.sleep(200)))
child.start()
has_trained.wait()
{killer}
child.join()
"""
    run = warm_watch(tmp_path, HEAD + source, "--fail-on", "error")

    assert (run.status, "no fault found" in run.stderr) == (status, not status)


LIBRARIES = """
import logging, sys, warnings
import hydra, lightning, optuna
from hydra.core.config_store import ConfigStore
from lightning.pytorch.tuner import Tuner
warnings.simplefilter("ignore")
logging.disable()

def objective(trial):
    rate = trial.suggest_categorical("rate", [1e-3, 5.0])
    return train(1e-3) + train(rate)  # As folds are.
study = optuna.create_study()
for rate in (1e-3, 1e-3, 5.0, 1e-3):
    study.enqueue_trial({"rate": rate})
study.optimize(objective, n_trials=4, catch=RuntimeError)
print([(trial.state.name, trial.value) for trial in study.trials])

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.lr = fresh(), 1e-3
    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
net, loader = Net(), torch.utils.data.DataLoader(list(zip(x, y)), 16)
trainer = lightning.Trainer(max_epochs=10, logger=False, enable_progress_bar=False, enable_checkpointing=False, enable_model_summary=False)
try:
    found = Tuner(trainer).lr_find(net, loader, max_lr=1e3, num_training=40, early_stop_threshold=None, update_attr=False)
    trainer.fit(net, loader)
    print(found.results["loss"][-1], net.net[0].bias.sum().item())
except RuntimeError as error:
    print(type(error).__name__)

ConfigStore.instance().store(name="sweep", node={"rate": 0.1})
@hydra.main(version_base=None, config_name="sweep")
def main(config):
    print(train(config.rate))
sys.argv[1:] = ["--multirun", "rate=0.001,4.0,0.002", "hydra.sweep.dir=jobs", "hydra/hydra_logging=disabled"]
main()
"""


def test_optuna_hydra_and_a_range_test_end_as_they_do_alone(tmp_path):
    expected = warm_plain(tmp_path / "plain", HEAD + LIBRARIES)

    run = watch(tmp_path / "watched", HEAD + LIBRARIES)

    assert (run.status, run.stdout) == (0, expected.stdout), run.stderr
    assert "'FAIL', None" in run.stdout and "\nnan\n" in run.stdout
    assert [(f["rule"], f["trial"]) for f in run.alarms] == [
        ("nonfinite/explosion", 2),
        ("nonfinite/explosion", 1),
    ]
    assert "test of rising rates" in run.report["findings"][2]["aftermath"]


def test_optuna_hydra_and_lightning_handle_a_stop(tmp_path):
    run = warm_watch(tmp_path, HEAD + LIBRARIES, "--on-fault", "stop")

    trials, range_test, *jobs = run.stdout.splitlines()
    assert (run.status, trials.count("COMPLETE"), range_test, len(jobs)) == (
        STOPPED,
        3,
        "FaultError",
        2,
    )
