"""Two runs of `firstfault run`, compared from their folders."""

import json
import shutil

import pytest
from support.harness import ROOT, firstfault, swapped, warm_watch
from support.pairs import PROGRAM

from firstfault.diff import folders, results, stored
from firstfault.errors import UsageError
from firstfault.storage import fingerprints
from firstfault.training.fingerprints import next_sampled

FORMATS = ROOT / "tests" / "formats"
LONG = PROGRAM.replace("range(3)", "range(20)").replace("gamma=0.5", "gamma=0.9")
PADDLE = """
import paddle
paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Dropout(0.1), paddle.nn.Linear(8, 1))
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())  # optimizer
for step in range(8):
    pass  # begin
    model(paddle.randn([8, 4])).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


def store(folder, program, *options):
    run = warm_watch(folder, program, *options)
    assert run.status == 0 and run.report["environment"]["internal_error"] is None, run.stderr
    return folder / "out"


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return store(tmp_path_factory.mktemp("baseline"), LONG)


def diff(before, after):
    return results.report_of(stored.diff(folders.load(before), folders.load(after)), {}).to_json()


@pytest.mark.parametrize(
    ("lines", "rule", "span", "words"),
    [
        ({"seed": "torch.manual_seed(1)"}, "start", [0, 0], "The seed is 1, and was 0"),
        ({"width": "WIDTH = 8"}, "start", [0, 0], "`first` (Linear) has `out_features` 8"),
        ({"end": "torch.rand(1)"}, "data", [6, 6], "The state of PyTorch's global generator differs"),
        ({"batch": "x = x * (2 if step >= 3 else 1)"}, "data", [3, 3], "input holds other values"),
        ({"after": "torch.rand(1) if step == 2 else None"}, "random", [2, 2], "global generator"),
        ({"dropout": "self.drop = nn.Dropout(0.3)"}, "forward", [0, 0], "`p` 0.3; before it was 0.1"),
        ({"block": "h = h.detach() + F.gelu(self.inner(h))"}, "gradient", [0, 0], "The loss is the same"),
        ({"optimizer": "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)"}, "setting", [0, 0], "`weight_decay` of `AdamW` is 0.01"),
        ({"backward": "(loss * (3 if step >= 70 else 1)).backward()"}, "forward", [65, 70], "At update 70 the loss"),
        ({"begin": "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.0) if epoch == 1 else optimizer"}, "setting", [6, 6], "The scheduler is None; before it was `StepLR`"),
        ({"stem": "h = self.norm(self.first(x / 3 * 3))"}, "rounding", [0, 0], "within the noise floor"),
    ],
)  # fmt: skip
def test_what_differed_first_is_named(tmp_path, baseline, lines, rule, span, words):
    (finding,) = diff(baseline, store(tmp_path, swapped(LONG, **lines)))["findings"]

    assert (finding["rule"], finding["evidence"]["span"]) == (f"difference/{rule}", span), finding
    assert words in finding["cause"] and "the text of `train.py`" in finding["cause"]


def test_a_jump_behind_rounding_comes_first(tmp_path, baseline):
    lines = {
        "stem": "h = self.norm(self.first(x / 3 * 3))",
        "batch": "y = 2 - y if step >= 30 else y",
    }

    real, note = diff(baseline, store(tmp_path, swapped(LONG, **lines)))["findings"]

    assert (real["step"], real["severity"]) == (30, "warning")
    assert (note["rule"], note["severity"]) == ("difference/rounding", "note")


def test_a_paused_tape_leaves_the_fingerprints_of_a_full_one(tmp_path, baseline):
    other = store(tmp_path, swapped(LONG, end="print(epoch)"), "--record-all")
    shifted = store(tmp_path / "shifted", swapped(LONG, backward="(loss + 1).backward()"))
    assert diff(baseline, shifted)["findings"] == []  # Another loss, with the same gradients.

    run = firstfault(tmp_path, "diff", baseline, other)

    assert run.status == 0 and "the same bits for 113 updates, and for 7 more" in run.stderr
    rows = [fingerprints.read(folder / "fingerprints.jsonl").rows for folder in (baseline, other)]
    assert rows[0] == rows[1] and all(row.inputs and row.order for row in rows[0])


def test_a_device_makes_checksums_that_tell_runs_apart(tmp_path):
    programs = (
        PROGRAM,
        swapped(PROGRAM, batch="x, y = (x.flip(0), y.flip(0)) if step >= 5 else (x, y)"),
    )
    folders = [
        store(tmp_path / str(n), program, "--like-cuda") for n, program in enumerate(programs)
    ]

    (finding,) = diff(*folders)["findings"]

    assert finding["evidence"]["span"] == [5, 5] and "input holds other values" in finding["cause"]


def test_paddle_runs_are_compared(tmp_path):
    edits = [{}, {"begin": "print(step)"}, {"begin": "paddle.rand([3]) if step == 5 else None"}]
    edits += [
        {
            "optimizer": "optimizer = paddle.optimizer.AdamW(0.01, beta1=0.8, parameters=model.parameters())"
        }
    ]
    first, *others = [
        store(tmp_path / str(n), swapped(PADDLE, **own)) for n, own in enumerate(edits)
    ]

    same, drawn, tuned = (diff(first, other) for other in others)

    assert same["environment"]["verdict"] == "the same bits for 8 updates."
    assert (drawn["findings"][0]["step"], drawn["findings"][0]["rule"]) == (5, "difference/data")
    assert "`beta1` of `AdamW` is 0.8" in tuned["findings"][0]["cause"]


def edited(source, target, change):
    shutil.copytree(source, target)
    for name in ("report.json", "fingerprints.jsonl", "metrics.csv"):
        if (target / name).exists():
            (target / name).write_text(change((target / name).read_text()))
    return target


def test_only_packages_that_could_explain_it_are_listed(tmp_path, baseline):
    other = store(tmp_path / "run", swapped(LONG, dropout="self.drop = nn.Dropout(0.3)"))
    versions = '"packages":{"tqdm":"%s","pandas":"%s","triton":"%s",'
    before = edited(
        baseline,
        tmp_path / "a",
        lambda text: text.replace('"packages":{', versions % ("1", "1", "1")),
    )
    after = edited(
        other, tmp_path / "b", lambda text: text.replace('"packages":{', versions % ("2", "2", "2"))
    )

    cause = diff(before, after)["findings"][0]["cause"]

    assert "triton 2, was 1" in cause and "pandas" not in cause and "tqdm 2" not in cause


def test_runs_of_the_last_release_give_what_they_can(tmp_path):
    old = FORMATS / "run-1"
    rows = (old / "metrics.csv").read_text().splitlines()
    cells = rows[4].split(",")
    changed = ",".join([*cells[:2], "99", *cells[3:]])
    other = edited(old, tmp_path / "other", lambda text: text.replace(rows[4], changed))

    assert "no checksums of the weights" in diff(old, old)["environment"]["verdict"]
    assert diff(old, other)["findings"][0]["evidence"]["span"] == [0, 3]


def test_fingerprints_of_format_1_open(tmp_path):
    sample = FORMATS / "fingerprints-1"

    found = fingerprints.read(sample / "fingerprints.jsonl")

    assert (found.facts["seed"], len(found.rows)) == (0, 17)
    assert found.rows[1].settings["optimizer 0"]["class"] == "AdamW"


def test_a_file_that_is_cut_short_or_resaved_gives_the_same_rows(tmp_path, baseline):
    text, file = (baseline / "fingerprints.jsonl").read_text(), tmp_path / "fingerprints.jsonl"
    file.write_text(text[:-20].replace("\n", "\r\n"), encoding="utf-16")

    assert fingerprints.read(file).rows[:20] == fingerprints.read(baseline / file.name).rows[:20]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"firstfault_fingerprints":2}', "has format 2"),
        ("", "not a file of firstfault's"),
        ('{"firstfault_fingerprints":1}\n{"step":"x","optimizer":0}', "`step` is of type str"),
        ('{"firstfault_fingerprints":1}\n[1]', "expected an object"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "fingerprints.jsonl").write_text(text)

    with pytest.raises(UsageError, match=message):
        fingerprints.read(tmp_path / "fingerprints.jsonl")


def test_a_million_updates_leave_few_lines():
    steps = [0]
    while steps[-1] < 1_000_000:
        steps.append(next_sampled(steps[-1]))

    assert steps[:9] == list(range(9)) and len(steps) < 90


def test_the_file_holds_none_of_the_users_data_and_loads_no_module(tmp_path):
    secret = "self.head = nn.Linear(WIDTH, 3)\nself.patients, self.ward = [4711, 4712], 'maternity'"

    lazy = """
    import importlib.util, sys
    open("slow.py", "w").write("raise SystemExit('loaded')")
    spec = importlib.util.find_spec("slow")
    sys.modules["slow"] = importlib.util.module_from_spec(spec)
    model.register_forward_hook(lambda *_: None if step else importlib.util.LazyLoader(spec.loader).exec_module(sys.modules["slow"]))
    """

    text = (
        store(tmp_path, swapped(PROGRAM, head=secret, batch="pass", prepare=lazy))
        / "fingerprints.jsonl"
    ).read_text()

    assert "maternity" not in text and "patients" not in text
    assert json.loads(text.splitlines()[1])["facts"]["modules"][1]["class"] == "Linear"
