"""Paddle's step time under firstfault and under FLAGS_check_nan_inf, as ratios to the plain one.

Three processes train the same model and take turns in short bursts, so that a drift in the
machine's speed hits all alike. A figure is the median, over the rounds, of the CPU times' ratio.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

BURST_STEPS = {"mlp": 40, "gru": 4, "transformer": 1}
WARM_UP_ROUNDS = 2


def build(workload):
    """A model, and a function that gives the loss of a fresh batch."""
    import paddle
    from paddle import nn

    cross_entropy = nn.functional.cross_entropy
    if workload == "mlp":
        model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        return model, lambda: cross_entropy(model(paddle.randn([32, 32])), paddle.arange(32) % 10)
    if workload == "gru":
        width, tokens, core = 64, (16, 10), nn.RNN(nn.GRUCell(64, 64))
    else:
        width, tokens = 128, (8, 32)
        core = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width), 2)
    table, head = nn.Embedding(1000, width, padding_idx=0), nn.Linear(width, 1000)

    def draw_loss():
        ids = paddle.randint(0, 1000, tokens)
        hidden = core(table(ids))
        return cross_entropy(head(hidden[0] if workload == "gru" else hidden), ids)

    return nn.LayerList([table, core, head]), draw_loss


def serve(workload, flagged):
    import paddle

    paddle.seed(0)
    model, draw_loss = build(workload)
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    paddle.set_flags({"FLAGS_check_nan_inf": flagged})
    steps = 1 if flagged else BURST_STEPS[workload]  # It is slow enough to time a single one.
    while sys.stdin.readline():
        start = time.process_time()
        for _ in range(steps):
            draw_loss().backward()
            optimizer.step()
            optimizer.clear_grad()
        print((time.process_time() - start) / steps, flush=True)


def start(workload, launcher=(), mode="plain"):
    return subprocess.Popen(
        [sys.executable, *launcher, __file__, "--serve", mode, "--workload", workload],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )


def time_burst(server):
    server.stdin.write("\n")
    server.stdin.flush()
    return float(server.stdout.readline() or sys.exit(server.stderr.read()))


def report(workload, rounds):
    with tempfile.TemporaryDirectory() as folder:
        servers = [
            start(workload),
            start(workload, ["-m", "firstfault", "run", "--out", folder]),
            start(workload, mode="flagged"),
        ]
        times = [list(map(time_burst, servers)) for _ in range(WARM_UP_ROUNDS + rounds)]
        for server in servers:
            server.communicate()
    times = times[WARM_UP_ROUNDS:]
    plain_ms = 1000 * statistics.median(row[0] for row in times)
    ours, flag = (statistics.median(row[n] / row[0] for row in times) for n in (1, 2))
    print(f"{workload}  plain {plain_ms:.1f} ms  firstfault {ours:.2f}  check-nan-inf {flag:.1f}")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=BURST_STEPS)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--serve", choices=["plain", "flagged"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    for workload in options.workload or BURST_STEPS:
        if options.serve:
            serve(workload, options.serve == "flagged")
        else:
            report(workload, options.rounds)


if __name__ == "__main__":
    main()
