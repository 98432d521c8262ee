"""--on-fault, checkpoints and metrics."""

import csv
import json
import math
import re
import textwrap

from paddle_adapter.scenarios import run_all, sources, watch_all

FAULTY = sources("faulty")
HEADER = """\
import paddle
from paddle import nn
from toy import Net, Points, batch

net = nn.Sequential(nn.BatchNorm1D(8), Net())
optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters(), grad_clip={clip})
"""
LOOP = """
for step in range(8):
    x, _ = batch()
    if step in {left_out}:
        net[1](x)  # Draws the same random numbers.
        continue
    (net(x) * (step not in {bad})).square().sum().sqrt().backward()
    optimizer.{update}
    optimizer.clear_grad()
"""
FIT = """
model = paddle.Model(net)
model.prepare(optimizer, nn.CrossEntropyLoss())
model.fit(Points(), Points(), batch_size=16, epochs=3, verbose=0)
"""


def loop(bad=(), left_out=(), update="step()", clip=None):
    return (HEADER + LOOP).format(bad=bad, left_out=left_out, update=update, clip=clip)


def state_of(output):
    """The random state, and the digests of the 8 weights and statistics."""
    return [
        line.replace("False", "True").split()[:10]
        for line in output.splitlines()
        if line.startswith(("random", "net"))
    ]


def test_skip_drops_an_update_by_minimize_and_undoes_a_clipped_one(tmp_path):
    by_value = "nn.ClipGradByValue(9.0)"  # It might clean the gradient, so the update is undone.
    programs = {
        "by_minimize": loop(bad=(3,), update="minimize(x)"),
        "without": loop(left_out=(3,)),
        "undone": loop(bad=(3,), clip=by_value),
        "clipped_without": loop(left_out=(3,), clip=by_value),
    }

    batch = watch_all(tmp_path, programs, "--on-fault", "skip")

    states = {name: state_of(batch.output(name)) for name in programs}
    assert states["by_minimize"] == states["without"] != []
    assert states["undone"] == states["clipped_without"]
    assert [finding["op"] for finding in batch.alarms("undone")] == ["sqrt"]


def test_repair_carries_loops_and_recomputed_code_to_their_end(tmp_path):
    programs = {
        **{name: FAULTY[name] for name in ("long_sentence", "fused_recurrence", "loop_by_hand")},
        "each_time": FAULTY["inside_recompute"],
        "no_remedy": FAULTY["swallowed_by_relu"],
    }

    batch = watch_all(tmp_path, programs, "--on-fault", "repair")

    assert [name for name in programs if batch.status(name)] == []
    assert not any(re.search("nan|inf", batch.output(name)) for name in programs)
    deeds = [(deed["action"], deed["step"]) for deed in batch.run.report["interventions"]]
    assert deeds == [*(("repair", step) for step in (7, 3, 3, 0, 1)), ("skip", 2), ("skip", 6)]


def test_checkpoints_load_and_metrics_hold_each_update(tmp_path):
    header = HEADER.format(clip=None)
    programs = {"fit": header + FIT, "stopped": loop(bad=(3,))}
    programs["three_steps"] = loop().replace("range(8)", "range(3)")

    batch = watch_all(tmp_path, programs, "--checkpoint-dir", "saved", "--keep", "2")

    saved = tmp_path / "saved"
    assert sorted(path.name for path in saved.iterdir()) == ["epoch-0002", "epoch-0003"]
    summary = json.loads((saved / "epoch-0003/checkpoint.json").read_text())
    assert (summary["updates"], summary["epochs"], summary["optimizers"]) == (12, 3, ["Adam"])
    with open(tmp_path / "out/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(int(r["step"]), int(r["epoch"])) for r in rows] == [(n, n // 4) for n in range(12)]
    assert {row["learning_rate"] for row in rows} == {"0.01"}
    assert all(0 < float(r[k]) < math.inf for r in rows for k in ("loss", "gradient_norm"))

    printed = textwrap.dedent(batch.run.finding["saved"].partition("\n")[2])
    loading = f"{header}{printed}\nassert len(optimizer.state_dict()) == 24\n"
    programs = {
        "resumed": loading,
        "reloaded": loading.replace("out/last-clean", "saved/epoch-0003"),
    }
    after = run_all(tmp_path, programs)
    assert state_of(after.output("resumed"))[1] == state_of(batch.output("three_steps"))[1]
    assert state_of(after.output("reloaded"))[1] == state_of(batch.output("fit"))[1]
