"""`with firstfault.watch():`, in real interpreters."""

import ast

import pytest
from support.harness import FINGERPRINT, PROGRAMS, warm_plain, warm_watch

import firstfault

BEFORE = """
import torch, torch.nn.functional as F
from torch import nn
import firstfault
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)

def train(bad_at=None, steps=12, clip_late=False):
    for step in range(steps):
        x, y = torch.rand(5, 4) * 10, torch.randint(3, (5,))
        if step == bad_at:
            x[2] = -1
        optimizer.zero_grad()
        F.cross_entropy(model(x.sqrt()), y).backward()
        optimizer.step()
        schedule.step()
        if clip_late:
            nn.utils.clip_grad_norm_(model.parameters(), 0.001)

train()
"""

EVERYTHING = """
import faulthandler, os, signal, sys, tempfile, threading, warnings

def everything():
    modules = [m for n, m in sys.modules.items() if n.partition(".")[0] in ("torch", "warnings")]
    owners = [*modules, *(v for m in modules for v in vars(m).values() if issubclass(type(v), type))]
    functions = {(id(o), n): v for o in owners for n, v in vars(o).items() if issubclass(type(v), (type(train), classmethod, staticmethod))}
    cells = [c.cell_contents for c in torch.optim.AdamW.step.__closure__]
    hooks = [sys.excepthook, sys.exit, *sys.meta_path, signal.getsignal(signal.SIGSEGV), faulthandler.is_enabled()]
    return functions, [cells, hooks, torch._C._len_torch_function_stack(), threading.active_count(), os.listdir(), os.listdir(tempfile.tempdir)]
"""


def run(folder, program):
    done = warm_plain(folder, BEFORE + program)
    assert done.status == 0, done.stderr
    return done


def test_fault_ends_the_block_with_findings_as_objects(tmp_path):
    done = run(tmp_path, """
try:
    with firstfault.watch(out="out", on_fault="stop") as session:
        train(bad_at=3)
except firstfault.FaultError as error:
    (finding,) = error.findings
    print(finding.rule, finding.op, finding.step, finding.fix.verified, finding.capsule)
    print(session.findings == error.findings, session.report.outcome.stopped)
print(all(p.isfinite().all() for p in model.parameters()))
""")  # fmt: skip

    assert done.stdout == "nonfinite/forward sqrt 3 True capsule\nTrue True\nTrue\n"
    assert done.stderr.count("error[nonfinite/forward]") == 1
    assert done.finding["op"] == "sqrt" and (tmp_path / "out/capsule/repro.py").exists()


def test_block_runs_to_its_end_by_default_and_each_model_gets_its_finding(tmp_path):
    done = run(tmp_path, """
import copy
with firstfault.watch() as session:
    for bad_at in (3, None, 2):
        model = copy.deepcopy(model).apply(lambda m: getattr(m, "reset_parameters", int)())
        optimizer = torch.optim.AdamW(model.parameters())
        train(bad_at=bad_at)
        print(all(p.isfinite().all() for p in model.parameters()))
print([(f.trial, f.step) for f in session.findings], session.report.outcome.stopped)
""")  # fmt: skip

    assert done.stdout == "False\nTrue\nFalse\n[(0, 3), (2, 2)] False\n"
    assert done.stderr.count('`on_fault="stop"`') == 2


def test_each_block_starts_afresh_with_its_own_options(tmp_path):
    done = run(tmp_path, """
for options in [{"on_fault": "skip"}, {"on_fault": "repair"}, {"on_fault": "skip", "ignore": "ineffective"}]:
    with firstfault.watch(show=False, **options) as session:
        train(bad_at=10, clip_late=True)
        with firstfault.watch() as inner:
            train()
    print([f.rule for f in session.findings], [i.action for i in session.report.interventions], inner.findings)
try:
    with firstfault.watch(show=False) as session:
        F.cross_entropy(model(torch.ones(1, 4)), torch.tensor([3]))
except IndexError:
    print(session.findings[0].rule, torch.tensor(-1.0).sqrt())
""")  # fmt: skip

    assert done.stdout.splitlines() == [
        "['ineffective/clipping', 'nonfinite/forward'] ['skip'] []",
        "['ineffective/clipping', 'nonfinite/forward'] ['repair'] []",
        "['nonfinite/forward'] ['skip'] []",
        "index/label tensor(nan)",
    ]
    assert done.stderr == ""


def test_everything_is_undone_on_exit(tmp_path):
    done = run(tmp_path, EVERYTHING + """
tempfile.tempdir = tempfile.mkdtemp(dir=".")
functions, rest = everything()
def changed():
    now, others = everything()
    return sum(now.get(key) is not value for key, value in functions.items()), others == rest
with firstfault.watch(on_fault="repair"):
    train(bad_at=3)
    print(changed()[0] > 20)
print(changed())
train(bad_at=3)
print(model[0].weight.isnan().any().item())
""")  # fmt: skip

    assert done.stdout == "True\n(0, True)\nTrue\n"


def test_block_under_run_hears_what_the_launcher_reports(tmp_path):
    program = "with firstfault.watch() as session:\n    train(clip_late=True)\nprint(session.findings[0].rule)"

    done = warm_watch(tmp_path, BEFORE + program)

    assert done.stdout == "ineffective/clipping\n" == done.finding["rule"] + "\n"
    assert done.stderr.count("warning[") == 1


def with_last_loop_watched(source):
    """The model, the optimizer and the loader are then older than the block."""
    loops = [node for node in ast.parse(source).body if isinstance(node, ast.For)]
    lines, start = source.splitlines(keepends=True), loops[-1].lineno - 1
    block = "import firstfault\nwith firstfault.watch(out='out'):\n"
    return "".join([*lines[:start], block, *(f"    {line}" for line in lines[start:])])


@pytest.mark.parametrize(
    "name",
    [
        "healthy/gradients_are_cleaned",
        "healthy/gan_two_optimizers",
        "healthy/lbfgs_closure",
        "healthy/stateful_stream_model",
        "random-stream/lookalike",
    ],
)
def test_healthy_loop_keeps_its_bits_in_a_block(tmp_path, name):
    source = (PROGRAMS / f"{name}.py").read_text()

    done = warm_plain(tmp_path / "watched", with_last_loop_watched(source) + FINGERPRINT)

    assert done.report["watched"]["updates"] and done.report["outcome"]["complete"]
    assert done.alarms == [], done.stderr
    assert done.stdout == warm_plain(tmp_path / "plain", source + FINGERPRINT).stdout


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"on_fault": "halt"}, "on_fault must be"),
        ({"ignore": ["misuse/brodcast"]}, "did you mean misuse/broadcast"),
        ({"deep_from": -1}, "counted from 0"),
        ({"out": __file__}, "it is a file"),
    ],
)
def test_bad_option_is_refused_before_the_block(options, says):
    with pytest.raises(ValueError, match=says):
        firstfault.watch(**options)
