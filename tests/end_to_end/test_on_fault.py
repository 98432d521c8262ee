"""--on-fault, and the state that is saved before a stop."""

import re
import textwrap

import pytest
from support.harness import PROGRAMS, STOPPED, assert_left_alone, warm_plain, warm_watch

# Batch 3 is bad in forward, so that BatchNorm's statistics are spoiled before any update sees it.
TRAINS = """
import torch
from torch import nn

class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {{}})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            speed = self.state[p].setdefault("speed", torch.zeros_like(p))
            p -= 0.1 * speed.mul_(0.9).add_(p.grad)

def describe(model, optimizer):
    state = optimizer.state_dict()["state"].values() if optimizer else ()
    tensors = [*model.state_dict().values(), *(t for s in state for t in s.values())]
    print([round(t.double().sum().item(), 9) for t in tensors])

def train(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    optimizer = {{"stock": torch.optim.Adam, "closure": torch.optim.Adam, "own": Momentum}}.get(kind)
    optimizer = optimizer and optimizer(model.parameters())
    for step in range(8):
        x, y = torch.rand(8, 4), torch.randn(8, 1)
        if step == 3:
            x[2, 1] = 0
            {at_bad_batch}

        def closure():
            model.zero_grad()
            loss = nn.functional.mse_loss(model(torch.log({operand})), y)
            loss.backward()
            return loss

        if kind == "closure":
            optimizer.step(closure)
        elif optimizer:
            closure()
            optimizer.step()
        else:
            closure()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
    describe(model, optimizer)

for kind in {kinds}:
    train(kind)
"""
EVERY_KIND = ["stock", "closure", "own", "by hand"]


def program(kinds, at_bad_batch="pass", operand="x"):
    return TRAINS.format(kinds=kinds, at_bad_batch=at_bad_batch, operand=operand)


def interventions(run):
    return [(item["action"], item["step"]) for item in run.report["interventions"]]


def test_skip_leaves_the_state_of_a_run_that_never_saw_the_batch(tmp_path):
    run = warm_watch(tmp_path / "watched", program(EVERY_KIND), "--on-fault", "skip")

    assert run.stdout == warm_plain(tmp_path, program(EVERY_KIND, "continue")).stdout != ""
    assert (run.status, interventions(run)) == (0, [("skip", 3)] * 4)
    assert (run.finding["op"], run.finding["count"]) == ("log", 4)
    assert run.stderr.count("step 3: dropped the update") == 4


def test_repair_gives_the_state_of_the_fixed_program(tmp_path):
    """Each kind has a line of its own, or the first remedy would stay on for the rest."""
    kinds = EVERY_KIND[:3]
    logarithms = "(\n" + "\n".join(f"torch.log({{0}}) if kind == {k!r} else" for k in kinds) + " x)"
    faulty, fixed = (
        program(kinds).replace("torch.log(x)", logarithms.format(x)) for x in ("x", "x + 1e-12")
    )

    run = warm_watch(tmp_path / "watched", faulty, "--on-fault", "repair")

    assert run.stdout == warm_plain(tmp_path, fixed).stdout != ""
    assert (run.status, interventions(run)) == (0, [("repair", 3)] * 3)


def test_second_repair_sees_the_first_remedy_once(tmp_path):
    source = """
        import torch
        import torch.nn.functional as F
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8):
            scores, target = model(torch.randn(8, 4)), torch.randn(8 * (step != 2), 3)
            spread = (scores * (step != 5)).square().sum()
            loss = {} + torch.sqrt({})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(round(model.weight.sum().item(), 5))
    """
    kept = "scores[: len(target)], target"
    faulty = source.format(f"F.mse_loss({kept}) * scores.mean()", "spread")
    safe_mean = f"F.mse_loss({kept}, reduction='sum') / max(target.numel(), 1) * scores.mean()"

    run = warm_watch(tmp_path / "watched", faulty, "--on-fault", "repair")

    assert interventions(run) == [("repair", 2), ("repair", 5)]
    assert run.stdout == warm_plain(tmp_path, source.format(safe_mean, "spread + 1e-12")).stdout


@pytest.mark.parametrize("options", [[], ["--like-cuda"]], ids=["in a fork", "in the process"])
def test_continue_changes_nothing_and_reports_the_cause_once(tmp_path, options):
    source = program(["stock"]) + "print(torch.rand(3))"

    run = warm_watch(tmp_path / "watched", source, "--on-fault", "continue", *options)

    assert run.finding["fix"]["verified"]

    assert run.stdout == warm_plain(tmp_path, source).stdout
    assert "nan" in run.stdout
    assert (run.status, interventions(run), len(run.report["findings"])) == (0, [], 1)


def test_interventions_end_when_faults_keep_coming(tmp_path):
    run = warm_watch(tmp_path, program(["stock"], operand="x * (step < 3)"), "--on-fault", "skip")

    assert (run.status, interventions(run)) == (STOPPED, [("skip", step) for step in range(3, 7)])
    assert "Faults keep coming" in run.finding["aftermath"]
    assert run.finding["count"] == 5
    assert (tmp_path / "out" / run.finding["capsule"]).is_dir()


@pytest.mark.parametrize("kind", ["stock", "own"])
def test_printed_lines_load_the_state_from_before_the_bad_step(tmp_path, kind):
    run = warm_watch(tmp_path, program([kind]))
    loading = textwrap.dedent(re.search(r"To load them:\n((?: {13}.*\n)+)", run.stderr)[1])
    # Three steps, then the state; and the state again, after loading it into a new model.
    source = program([kind], "break").replace(
        "    describe(model, optimizer)\n",
        "    describe(model, optimizer)\n"
        "    expected = torch.rand(1)\n"
        "    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))\n"
        "    optimizer = type(optimizer)(model.parameters())\n"
        f"{textwrap.indent(loading, '    ')}"
        "    describe(model, optimizer)\n"
        "    print(torch.rand(1) == expected)\n",
    )

    expected, loaded, same_random_state = warm_plain(tmp_path, source).stdout.splitlines()

    assert (run.status, loaded, same_random_state) == (0, expected, "tensor([True])")


@pytest.mark.parametrize("policy", ["repair", "skip"])
def test_translator_finishes_with_finite_costs(tmp_path, policy):
    run = warm_watch(
        tmp_path, PROGRAMS / "backward/long_sentence_in_decoder.py", "--on-fault", policy
    )

    costs = [float(line.split()[-1]) for line in run.stdout.splitlines()]
    assert (run.status, len(costs)) == (0, 7)
    assert costs[-1] < costs[0] / 2
    # The second long sentence meets the remedy that stayed on.
    steps = [24] if policy == "repair" else [24, 49]
    assert interventions(run) == [(policy, step) for step in steps]
    assert run.finding["count"] == len(steps)


@pytest.mark.parametrize(
    ("name", "action", "options"),
    [
        ("optimizer/faulty", "repair", []),
        ("input/faulty", "repair", ["--like-cuda"]),
        ("forward/lightning_accumulates", "repair", []),
        ("buffer/faulty", "skip", []),
    ],
)
def test_repair_carries_other_programs_to_their_end(tmp_path, name, action, options):
    run = warm_watch(tmp_path, PROGRAMS / f"{name}.py", "--on-fault", "repair", *options)

    assert (run.status, {kind for kind, _ in interventions(run)}) == (0, {action})
    assert len(run.report["findings"]) == 1
    assert "nan" not in run.stdout


def test_line_search_is_put_on_and_the_step_made_again(tmp_path):
    source = """
        import torch
        torch.manual_seed(0)
        x, visits = torch.randn(400, 4), torch.full((400,), 900.0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10)

        def closure():
            optimizer.zero_grad()
            loss = torch.nn.functional.poisson_nll_loss(model(x).squeeze(1), visits)
            loss.backward()
            return loss

        for _ in range(4):
            optimizer.step(closure)
        print(round(model.bias.exp().item()))
    """

    run = warm_watch(tmp_path, source, "--on-fault", "repair")

    assert (run.stdout, interventions(run)) == ("900\n", [("repair", 0)])
    assert 'line_search_fn="strong_wolfe")' in run.finding["fix"]["text"]


@pytest.mark.parametrize("name", ["gradients_are_cleaned", "unusual_updates"])
def test_healthy_program_keeps_its_bits_under_repair(tmp_path, name):
    run = assert_left_alone(tmp_path, PROGRAMS / f"healthy/{name}.py", "--on-fault", "repair")

    assert interventions(run) == []
    assert {path.name for path in (run.folder / "out").iterdir()} == {
        "report.json",
        "metrics.csv",
        "fingerprints.jsonl",
        "firstfault.html",
    }
