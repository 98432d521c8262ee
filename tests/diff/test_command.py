"""The forms of the command, each in real interpreters."""

import os
import subprocess
import sys

import pytest
from support.harness import FIRSTFAULT, execute, firstfault, place, swapped, warm_python
from support.pairs import PROGRAM, diff

SMALL = """
import sys
import torch

torch.manual_seed(0)
rate = float(sys.argv[1]) if sys.argv[1:] else 0.1  # rate
rows = torch.randn(8, 4)  # rows
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=rate)
for step in range(6):  # loop
    optimizer.zero_grad()
    model(rows).square().mean().backward()  # backward
    optimizer.step()
open("saved", "a").write("trained\\n")
"""


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(
        ["git", *identity, *words], cwd=folder, check=True, capture_output=True
    ).stdout


def warm_diff(folder, *words):
    return firstfault(folder, "diff", "--out", "out", *words)


def test_a_commit_is_compared_without_touching_the_working_tree(tmp_path):
    lines = {
        "rate": "from settings import rate",
        "rows": "rows = torch.randn(int(open('size').read()), 4)",
    }
    place(tmp_path, swapped(SMALL, **lines))
    (tmp_path / "settings.py").write_text("rate = 0.1\n")
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-m", "first")
    (tmp_path / "size").write_text("8")  # Not tracked, as data seldom is.
    (tmp_path / "settings.py").write_text("rate = 0.3\n")
    index = (tmp_path / ".git/index").read_bytes()

    run = warm_diff(tmp_path, "--rev", "HEAD", "--", warm_python(), "train.py")

    assert (run.status, run.finding["step"]) == (1, 0), run.stderr
    assert "`lr` 0.3; before it was 0.1" in run.finding["cause"]
    places = [(place["file"], place["line"]) for place in run.finding["related"]]
    assert {("settings.py", 1), ("HEAD:train.py", 9)} <= {
        *places,
        tuple(run.finding["location"].values())[:2],
    }
    assert (tmp_path / "settings.py").read_text() == "rate = 0.3\n"
    assert (tmp_path / ".git/index").read_bytes() == index
    assert not (tmp_path / "saved").exists()  # Both were stopped, and neither saved its model.
    assert "They write what they always write" in run.stderr
    assert "+ after" in run.stderr and "polyline" in (tmp_path / "out/firstfault.html").read_text()


def test_the_order_of_a_set_is_proved_by_another_hash_seed(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    rows = """
    words = [f"word{n}" for n in range(32)]
    numbers = {word: n for n, word in enumerate(set(words))}
    rows = torch.tensor([numbers[word] / 32 for word in words]).view(8, 4)
    """
    # No optimizer, which would import the compiler in each of the five interpreters.
    program = swapped(SMALL, rows=rows).replace(
        "optimizer = torch.optim.SGD(model.parameters(), lr=rate)", ""
    )
    program = program.replace("optimizer.zero_grad()", "model.zero_grad()")
    place(
        tmp_path,
        program.replace("optimizer.step()", "model.weight.data -= rate * model.weight.grad"),
    )

    run = execute([*FIRSTFAULT, "diff", "--out", "out", "train.py", "0.2"], tmp_path)

    assert run.finding["rule"] == "difference/set-order"
    assert "enumerate(set(words))" in run.finding["location"]["source"]


def test_ranks_are_compared_one_by_one(tmp_path):
    """Only rank 1 has other data, and the gradients' mean takes that to both."""
    launch = """
    import os, tempfile
    import torch.distributed as dist
    store = os.path.join(tempfile.mkdtemp(), "store")
    os.environ["RANK"] = str(int(os.fork() == 0))
    """
    joined = """
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(os.environ["RANK"]), world_size=2)
    rate, rows = 0.1, torch.randn(8, 4) + dist.get_rank()
    """
    backward = """
    scale = {} if dist.get_rank() and step >= 3 else 1.0
    model(rows * scale).square().mean().backward()
    for p in model.parameters():
        dist.all_reduce(p.grad)
    """
    programs = [
        swapped(SMALL, rate=launch, rows=joined, backward=backward.format(n)) for n in (1.0, 2.0)
    ]

    (finding,) = diff(tmp_path, *programs)["findings"]

    assert (finding["step"], finding["ranks"], finding["op"]) == (3, [1], "mul")


def test_programs_that_cannot_both_be_alive_run_one_after_the_other(tmp_path):
    lock = "import fcntl\nfcntl.flock(held := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)\nrate = {}"

    report = diff(tmp_path, *(swapped(SMALL, rate=lock.format(rate)) for rate in (0.1, 0.2)))

    assert "`lr` 0.2" in report["findings"][0]["title"]


def test_neither_program_runs_far_past_the_update(tmp_path):
    count = "loss.backward()\nopen(f'{__file__}.count', 'a').write('.')"
    long = swapped(PROGRAM, backward=count).replace("range(3)", "range(1000)")

    report = diff(tmp_path, long, swapped(long, batch="x = x * (2 if step >= 60 else 1)"))

    assert report["findings"][0]["step"] == 60
    assert all(
        (tmp_path / side / "train.py.count").stat().st_size <= 2.3 * 61
        for side in ("before", "after")
    )


def test_a_program_that_cannot_run_twice_still_gets_its_update(tmp_path):
    once = "import os\nos.mkdir(__file__ + '.out')\nrate = {}"

    (finding,) = diff(tmp_path, *(swapped(SMALL, rate=once.format(r)) for r in (0.1, 0.2)))[
        "findings"
    ]

    assert (finding["rule"], finding["step"]) == ("difference/unexplained", 0)
    assert "when it was run again" in finding["cause"] and "FileExistsError" in finding["cause"]


def test_updates_limits_a_program_that_never_ends(tmp_path):
    place(tmp_path, swapped(SMALL, loop="while True:"))

    run = warm_diff(tmp_path, "--updates", "9", "--", warm_python(), "train.py")

    assert (run.status, run.report["findings"]) == (0, [])
    assert "the same bits for 9 updates, where --updates ended both" in run.stderr


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import torch\nraise KeyError('no such column')", "KeyError: 'no such column'"),
        ("import torch\nprint('hello')", "made no update"),
        (
            SMALL + "1 / 0",
            "the same bits for 6 updates; then before ended with status 1: ZeroDivisionError",
        ),
    ],
)
def test_a_bad_program_is_no_pass(tmp_path, program, message):
    run = warm_diff(place(tmp_path, program), "--", warm_python(), "train.py")

    assert (run.status, run.report["outcome"]["complete"]) == (2, False)
    assert message in run.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to compare"),
        (["absent.py"], "no such script: absent.py"),
        (["train.py", "absent.py"], "no such script: absent.py"),
        (["run-1", "run-2"], "no such script or folder: run-1"),
        ([".", "."], "report.json"),
        ([".", "train.py"], "for stored runs give two"),
        (["--python", "absent", "train.py"], "no such interpreter"),
        (["--python", sys.executable, "--", "sh", "x"], "there is no sh beside"),
        (["--rev", "absent", "train.py"], "absent is no commit"),
        (["--rev=--all", "train.py"], "--all is no commit"),
        (["--rev", "HEAD", "new.py"], "new.py is not in HEAD"),
    ],
)
def test_bad_input_is_named(tmp_path, words, message):
    place(tmp_path, SMALL)
    for step in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(tmp_path, *step)
    (tmp_path / "new.py").write_text("")
    git(tmp_path, "add", "new.py")

    run = firstfault(tmp_path, "diff", *words)

    assert run.status == 2 and message in run.stderr, run.stderr
    assert not os.path.exists(tmp_path / ".firstfault")
