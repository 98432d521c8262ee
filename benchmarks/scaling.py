"""How firstfault's time grows with ten times the parameters, or the operations, of a step.

Each run makes 24 updates, half of them audited, and then meets a NaN. Times are the process's own
CPU time; the diagnosis leaves out the experiments. The added time is a small difference, which a
drift in the machine's speed would swamp. So the runs take turns, and each step counts with its
least time over the rounds.
"""

import gc
import itertools
import json
import subprocess
import sys
import tempfile
import time

STEPS = 24
ROUNDS = 9
# Layers, their width, and the operations between modules.
SHAPES = {
    "parameter tensors": [(40, 8, 0), (400, 8, 0)],
    "parameter elements": [(4, 316, 0), (4, 1000, 0)],
    "operations": [(1, 8, 300), (1, 8, 3000)],
}


def serve(layers, width, operations):
    import torch
    from torch import nn

    from firstfault.training import trials

    trials.MOST_WORK = 0
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    gc.freeze()  # Or a collection of PyTorch's own objects would land in one run and not another.
    marks = []
    try:
        for step in range(STEPS + 1):
            marks.append(time.process_time())
            optimizer.zero_grad()
            x = model(torch.randn(8, width))
            for _ in range(operations):
                x = x * 1.0001
            (x.square().mean() - 100 * (step == STEPS)).sqrt().backward()
            optimizer.step()
    finally:
        marks.append(time.process_time())
        print(json.dumps([end - start for start, end in itertools.pairwise(marks)]))


def step_times(launcher, shape):
    command = [sys.executable, *launcher, __file__, *map(str, shape)]
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)


def timed(variants):
    """For each variant, the time of its updates and of the step with the NaN."""
    rounds = [[step_times(*variant) for variant in variants] for _ in range(ROUNDS)]
    for runs in zip(*rounds, strict=True):
        *updates, last = map(min, zip(*runs, strict=True))
        yield sum(updates), last


def main():
    print("growth of the time for ten times as many")
    for name, shapes in SHAPES.items():
        times = list(timed(list(itertools.product([[], ["-m", "firstfault", "run"]], shapes))))
        plain, watched = times[:2], times[2:]
        added = [ours[0] - theirs[0] for ours, theirs in zip(watched, plain, strict=True)]
        print(
            f"  {name:<19} plain {plain[1][0] / plain[0][0]:.1f}"
            f"  watched {watched[1][0] / watched[0][0]:.1f}  added {added[1] / added[0]:.1f}"
            f"  diagnosis {watched[1][1] / watched[0][1]:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
