"""Checkpoints hold all that a Paddle training needs, and metrics the norm before clipping."""

import csv

import pytest
from paddle_adapter.scenarios import run_all, watch_all

TRAINS = """\
import numpy as np
import paddle
from paddle import nn
from toy import Net, Points

np.random.seed(0)
others = [Net() for _ in range({others})]  # They change the names that Paddle gives parameters.
paddle.seed(0)
net = nn.Sequential(nn.BatchNorm1D(8), Net())
net.register_buffer("edges", (paddle.eye(3) * {others}).to_sparse_coo(2))
net.register_buffer("coarse", paddle.full([2], {others}, "float32").astype("bfloat16"))
average = nn.Sequential(nn.BatchNorm1D(8), Net())
schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5)
optimizer = paddle.optimizer.Adam(schedule, parameters=net.parameters())
loader = paddle.io.DataLoader(Points(32), batch_size=8, shuffle=True)
start = 0
if {folder!r}:
    import firstfault
    objects = dict(net=net, average=average, optimizer=optimizer, schedule=schedule)
    start = firstfault.restore({folder!r}, **objects).epochs
for epoch in range(start, 3):
    for x, y in loader:
        nn.functional.cross_entropy(net(x), y).backward()
        gradients = [p.grad for p in net.parameters() if not p.stop_gradient]
        print("norm", float(paddle.concat([g.flatten() for g in gradients]).norm()))
        if epoch:
            nn.utils.clip_grad_norm_(net[1].head.parameters(), 0.1)
        if epoch < 2:
            nn.utils.clip_grad_value_(net.parameters(), 0.01)
        optimizer.step()
        optimizer.clear_grad()
    for kept, live in zip(average.parameters(), net.parameters()):
        kept.set_value(kept.lerp(live, float(paddle.rand([]))))
    schedule.step()
weights = [float(layer[1].head.weight.sum()) for layer in (net, average)]
print("end", weights, net.edges.to_dense().sum().item(), net.coarse.astype("float32").tolist())
"""


def lines(output, word):
    return [line.removeprefix(word) for line in output.splitlines() if line.startswith(word)]


def test_run_resumes_to_the_same_bits_and_metrics_hold_the_unclipped_norm(tmp_path):
    whole = {"whole": TRAINS.format(folder=None, others=1)}

    batch = watch_all(tmp_path, whole, "--checkpoint-dir", "saved")
    after = run_all(tmp_path, {"resumed": TRAINS.format(folder="saved/epoch-0001", others=2)})

    assert after.status("resumed") == 0, after.run.stderr
    assert lines(after.output("resumed"), "end") == lines(batch.output("whole"), "end") != []
    with open(tmp_path / "out/metrics.csv") as file:
        norms = [float(row["gradient_norm_before_clipping"]) for row in csv.DictReader(file)]
    assert norms == pytest.approx([*map(float, lines(batch.output("whole"), "norm"))], rel=1e-4)
