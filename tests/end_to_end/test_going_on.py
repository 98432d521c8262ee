"""After a fault the program goes on: to its own recovery, or to the next trial of its sweep."""

import pytest
from support.harness import STOPPED, assert_ends_as_alone, plain, warm_watch, watch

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


def test_each_trial_gets_its_own_finding_and_a_later_model_is_audited(tmp_path):
    source = """
print([train(rate) for rate in (5.0, 1e-3, 2.0)])
model = fresh()
start = copy.deepcopy(model.state_dict())
for rate in (1e-3, 3.0, 1e-3):
    model.load_state_dict(start)
    print(train(rate, model))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for _ in range(8):
    step(model, optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
"""
    run = assert_ends_as_alone(tmp_path, HEAD + source)

    assert summary(run) == [
        ("nonfinite/explosion", "error", 0),
        ("nonfinite/explosion", "error", 2),
        ("nonfinite/explosion", "error", 4),
        ("ineffective/clipping", "warning", None),
    ]
    first, second, reloaded, _ = run.report["findings"]
    assert "rate was 5" in first["cause"] and "rate was 2" in second["cause"]
    assert "recovered" not in reloaded["aftermath"]
    assert "`--on-fault stop`, `skip` or `repair`" in first["aftermath"].splitlines()[1]
    assert ", trial 2, step" in run.stderr
    assert len(list((run.folder / "out").glob("last-clean*"))) == 3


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


ROLLS_BACK = """
model = fresh()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for number in range(20):
    kept = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    loss = step(model, optimizer, spoiled if number in {bad_steps} else x)
    if loss != loss and number < 15:
        model.load_state_dict(kept[0])
        {and_then}
print(loss)
"""
BOTH = "optimizer.load_state_dict(kept[1])"


@pytest.mark.parametrize(
    ("bad_steps", "and_then", "severities", "words"),
    [
        ([5, 6, 11], BOTH, ["note"], "trained on with finite weights from step 12"),
        ([5, 17], BOTH, ["error"], "recovered once, but not for good"),
        ([14], "pass", ["warning", "error"], "put finite weights back"),
    ],
    ids=["always", "not the last time", "without its optimizer"],
)
def test_recovery_is_reported(tmp_path, bad_steps, and_then, severities, words):
    source = HEAD + ROLLS_BACK.format(bad_steps=bad_steps, and_then=and_then)

    run = assert_ends_as_alone(tmp_path, source)

    first = run.report["findings"][0]
    assert [finding["severity"] for finding in run.report["findings"]] == severities
    assert (first["rule"], first["count"]) == ("nonfinite/input", len(bad_steps))
    assert words in first["aftermath"]
    assert "firstfault: recovered for now: the program put finite weights back" in run.stderr


@pytest.mark.parametrize(
    ("again", "leave", "severity"),
    [
        ("model.load_state_dict(start)", "pass", "error"),
        ("for layer in model: layer.reset_parameters()", "pass", "error"),
        ("model.load_state_dict(start)", "break", "warning"),
        ("model.load_state_dict(best)", "pass", "warning"),
    ],
    ids=["fold from a copy", "fold from scratch", "retry", "from the best weights"],
)
def test_next_fold_is_no_recovery(tmp_path, again, leave, severity):
    source = f"""
model = fresh()
start = copy.deepcopy(model.state_dict())
optimizer = torch.optim.Adam(model.parameters())
for number in range(10):
    if number == 2:
        best = copy.deepcopy(model.state_dict())
    if not step(model, optimizer, spoiled if number == 4 else x) < 1e9:
        {leave}
{again}
train(1e-3, model)
"""
    assert summary(warm_watch(tmp_path, HEAD + source)) == [("nonfinite/input", severity, 0)]


def test_range_test_that_diverges_on_purpose_is_no_alarm(tmp_path):
    source = """
model = fresh()
start = copy.deepcopy(model.state_dict())
optimizer = torch.optim.SGD(model.parameters(), 1e-5)
for _ in range(30):
    loss = step(model, optimizer)
    optimizer.param_groups[0]["lr"] *= 2
model.load_state_dict(start)
print(loss, train(1e-3, model))
"""
    run = assert_ends_as_alone(tmp_path, HEAD + source)

    assert summary(run) == [("nonfinite/explosion", "note", 0)]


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


def test_program_that_goes_on_after_a_stopped_thread_is_not_interrupted(tmp_path):
    source = """
import threading, time
(thread := threading.Thread(target=train, args=(5.0,))).start()
thread.join()
time.sleep(6.5)
print("done")
"""
    run = watch(tmp_path, HEAD + source, "--on-fault", "stop")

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


def test_program_may_catch_a_stop_and_go_on(tmp_path):
    source = """
for rate in (5.0, 1e-3, 2.0):
    try:
        print(train(rate) < 1e3)
    except RuntimeError as error:
        print(type(error).__name__, error.findings[0].trial)
model = fresh()
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for number in range(6):
    try:
        print(step(model, optimizer, spoiled if number == 2 else x) < 1e3)
    except Exception:
        pass
"""
    run = warm_watch(tmp_path, HEAD + source, "--on-fault", "stop")

    assert run.stdout.split() == ["FaultError", "0", "True", "FaultError", "2", *["True"] * 5]
    assert (run.status, [f["trial"] for f in run.report["findings"]]) == (STOPPED, [0, 2, 3])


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
    expected = plain(tmp_path / "plain", HEAD + LIBRARIES)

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
