"""A fix removes the cause: bad data and missing steps are named, and never guarded away."""

import re

import pytest
from paddle_adapter.scenarios import watch_all
from support.cures import run_pasted
from support.harness import text_of, warm_plain, warm_watch

SCRIPT = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
X = torch.randn(256, 4)
Y = (0.3 * X.sum(1, keepdim=True) + 3).exp()
model = nn.Linear(4, 3)
{set_up}
optimizer = torch.optim.Adam(model.parameters(), 0.1)
for x, y in zip(X.split(32), Y.split(32)):
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
"""
FIT = "F.mse_loss(model(x)[:, :1], {})"
CLASSES = "Y = X[:, :3].argmax(1)"
EMBEDDING = "model = nn.Embedding(100, 3)\n"
GUARD = re.compile(r"clamp|clip\(|epsilon")


def script(loss, set_up=""):
    return SCRIPT.format(loss=loss, set_up=set_up)


def watched(folder, program):
    return warm_watch(folder, program, "--on-fault", "stop")


def only_finding(run):
    (finding,) = run.report["findings"]
    return finding


# Words of the finding, the faulty program and its fixed twin.
CURED = {
    "marker": (
        "the data holds -999",
        script(FIT.format("torch.log(y / 10)"), "Y[100::16] = -999"),
        script(
            "F.mse_loss(model(x)[y[:, 0] > 0, :1], torch.log(y[y[:, 0] > 0] / 10))",
            "Y[100::16] = -999",
        ),
    ),
    "log_of_logits": (
        "nothing keeps its operand above 0",
        script("F.nll_loss(torch.log(model(x)), y)", CLASSES),
        script("F.cross_entropy(model(x), y)", CLASSES),
    ),
    "table_sized_from_all_the_data": (
        "run from 0 to 255",
        script("model(y).square().mean()", EMBEDDING + "Y = torch.arange(256)"),
        script("model(y).square().mean()", "model = nn.Embedding(256, 3)\nY = torch.arange(256)"),
    ),
    "one_batch_without_labels": (
        "every label is -100",
        script("F.cross_entropy(model(x), y)", CLASSES + "\nY[96:128] = -100"),
        script("F.cross_entropy(model(x), y).nan_to_num()", CLASSES + "\nY[96:128] = -100"),
    ),
    "rounding_below_zero": (
        "`sqrt` of a negative number",
        script(FIT.format("((y + 1e3) ** 2 - y**2 - 2e3 * y - 1e6).sqrt()")),
        script(FIT.format("((y + 1e3) ** 2 - y**2 - 2e3 * y - 1e6).clamp(min=0).sqrt()")),
    ),
    "upper_edge_of_a_grid": (
        "one past the end",
        script("model(x).gather(1, (3 * y / y.max()).long()).mean()"),
        script("model(x).gather(1, (3 * y / y.max()).long().clamp(max=2)).mean()"),
    ),
}

# Words of the finding, and the program. No guard may be offered, and nothing called verified.
ADVISED = {
    "marker_in_the_first_batch": (
        "the data holds -1",
        script(FIT.format("y.log1p()"), "Y[:20] = -1"),
    ),
    "zero_for_missing": ("the data holds 0", script(FIT.format("y.log()"), "Y[100::16] = 0")),
    "centred_before_the_root": (
        "the data is out of its range",
        script(FIT.format("(y - y.mean()).sqrt()")),
    ),
    "logarithm_taken_twice": (
        "leave out `log`",
        script("F.nll_loss(model(x).log_softmax(1).log(), y)", CLASSES),
    ),
    "cosine_not_normalised": (
        "normalise both vectors",
        script("(model(x) * x[:, :3]).sum(1).acos().mean()"),
    ),
    "scores_for_probabilities": (
        "_with_logits",
        script("nn.BCELoss()(model(x), (x[:, :3] > 0).float())"),
    ),
    "every_mask_is_empty": (
        "divides by zero",
        script("(model(x) * (y < 0)).sum() / (y < 0).sum()"),
    ),
    "diagonal_masked_too": (
        "fully masked row",
        script("(model(x) + torch.full((32, 3), -torch.inf).triu()).softmax(1)[:, 0].sum()"),
    ),
    "table_seen_through_one_batch": (
        "at least",
        script("model(torch.randint(120, (8,))).mean()", EMBEDDING),
    ),
    "marker_for_an_id": (
        "If 9999 marks",
        script("model(y).mean()", EMBEDDING + "Y = torch.arange(256) % 100\nY[70] = 9999"),
    ),
    "labels_of_minus_one_and_one": (
        "Renumber",
        script("F.cross_entropy(model(x)[:, :2], y)", "Y = X[:, 0].sign().long()"),
    ),
    "void_that_nothing_masks": (
        "mask those positions",
        script("(model(x) * F.one_hot(y, 3)).mean()", CLASSES + "\nY[70] = 255"),
    ),
}


@pytest.mark.parametrize("name", CURED)
def test_pasted_fix_ends_as_the_fixed_twin_does(tmp_path, name):
    words, faulty, fixed = CURED[name]

    run = watched(tmp_path, faulty)

    assert words in text_of(only_finding(run)) and only_finding(run)["fix"]["verified"], run.stderr
    expected = float(warm_plain(tmp_path / "twin", fixed).stdout)
    assert float(run_pasted(run)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ADVISED)
def test_cause_is_named_and_not_guarded(tmp_path, name):
    words, faulty = ADVISED[name]

    run = watched(tmp_path, faulty)

    fix = only_finding(run)["fix"]
    assert words in text_of(only_finding(run)), run.stderr
    assert not (fix["verified"] or fix["edits"] or GUARD.search(fix["text"])), run.stderr


def test_no_fix_edits_or_names_a_file_of_a_library(tmp_path):
    package = tmp_path / "site-packages"
    package.mkdir()
    (package / "scoring.py").write_text("def length(x):\n    return x.square().sum(1).sqrt()\n")
    set_up = "import sys\nsys.path.append('site-packages')\nimport scoring"

    run = watched(tmp_path, script("scoring.length(model(x) * (y < 50)).mean()", set_up))

    assert "no finite gradient at 0" in only_finding(run)["title"]
    assert "scoring.py" not in text_of(only_finding(run))
    assert not (only_finding(run)["fix"]["verified"] or only_finding(run)["fix"]["edits"])


def test_labels_that_are_all_ignored_are_the_only_finding(tmp_path):
    program = script("F.cross_entropy(model(x), y)", "Y = torch.full((256,), -100)")

    (finding,) = watched(tmp_path, program).report["findings"]

    assert "every label is -100" in finding["title"]
    assert not finding["fix"]["verified"] and not finding["fix"]["edits"]


PADDLE_SCRIPT = """\
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
X = paddle.randn([256, 4])
Y = (0.3 * X.sum(1, keepdim=True) + 3).exp()
model = nn.Linear(4, 3)
{set_up}
optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
for start in range(0, 256, 32):
    x, y = X[start : start + 32], Y[start : start + 32]
    loss = {loss}
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
"""
# Words of the finding, whether it is verified, the loss and the set-up.
IN_PADDLE = {
    "marker": ("the data holds -999", None, FIT.format("paddle.log(y / 10)"), "Y[100::16] = -999"),
    "log_of_logits": (
        "log_softmax(model(x), 1)",
        True,
        "F.nll_loss(paddle.log(model(x)), y)",
        CLASSES,
    ),
    "unbounded": ("_with_logits", None, "F.binary_cross_entropy(model(x)[:, :1], y * 0)", ""),
    "always_empty": ("divides by zero", None, "(model(x) * (y * 0)).sum() / (y * 0).sum()", ""),
    "small_table": (
        "nn.Embedding(256, 3)",
        None,
        "model(y).mean()",
        EMBEDDING + "Y = paddle.arange(256)",
    ),
    "frozen_head": (
        "only frozen",
        None,
        "model(body(x)).mean()",
        "body = nn.Linear(4, 4)\nmodel.weight.stop_gradient = model.bias.stop_gradient = True",
    ),
}


def test_paddle_gets_the_same_causes(tmp_path, subtests):
    programs = {
        name: PADDLE_SCRIPT.format(loss=loss, set_up=set_up)
        for name, (*_, loss, set_up) in IN_PADDLE.items()
    }

    batch = watch_all(tmp_path, programs, "--on-fault", "stop")

    for name, (words, verified, *_) in IN_PADDLE.items():
        with subtests.test(name):
            (finding,) = batch.findings(name)
            assert words in text_of(finding)
            assert finding["fix"]["verified"] is verified


COLUMNS = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
x, other, labels = torch.rand(64, 4) + 1, torch.arange(64) % 10, torch.arange(64) % 2
{spoil}
table, model = torch.nn.Embedding(10, 4), torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD([*table.parameters(), *model.parameters()], 0.01)
data = torch.utils.data.TensorDataset(x, other, labels, torch.arange(64))
for inputs, tokens, targets, numbers in torch.utils.data.DataLoader(data, 8):
    optimizer.zero_grad()
    scores = model(inputs.log() + table(tokens))
    F.cross_entropy(scores, targets).backward()
    optimizer.step()
    print((numbers * (scores.argmax(1) == targets)).sum())
"""


def test_bad_label_is_not_found_in_another_column(tmp_path):
    found = warm_watch(tmp_path, COLUMNS.format(spoil="labels[35] = 2")).finding

    assert "sample 35 " in found["cause"] and "0 to 9" not in found["cause"]


def test_dropping_samples_cuts_the_whole_batch(tmp_path):
    found = warm_watch(tmp_path, COLUMNS.format(spoil="x[35, 1] = -999")).finding

    assert found["fix"]["verified"] and "numbers[keep]" in found["fix"]["edits"][0]["lines"][-1]


def test_infinity_that_is_written_into_an_input_is_no_mask(tmp_path):
    source = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        x = torch.ones(8, 4)
        x[0, 0] = float("inf")
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters()).step()
    """
    found = warm_watch(tmp_path, source).finding

    assert (found["rule"], found["title"]) == ("nonfinite/input", "input holds inf")
