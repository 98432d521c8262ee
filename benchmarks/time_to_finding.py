"""From the start of a faulty step of the `gpt` workload until the finding is on the terminal."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time

FAULTY_STEP = 14
ROUNDS = 3


def serve(experiments):
    import torch
    from workloads import gpt

    class Rooted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.tensor(100.0))

        def forward(self, x):
            return (x + self.offset).sqrt()

    if experiments == "none":
        from firstfault.training import trials

        trials.MOST_WORK = 0
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, draw_loss = gpt()
    model.transformer.h[2].mlp.act = rooted = Rooted()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(FAULTY_STEP + 1):
        if step == FAULTY_STEP:
            rooted.offset.zero_()
        print(time.monotonic(), flush=True)
        optimizer.zero_grad()
        draw_loss().backward()
        optimizer.step()


def run(launcher, experiments):
    """When each step began, and when a finding that names the operation was shown."""
    command = [sys.executable, *launcher, __file__, experiments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, text=True, **pipes) as process,
    ):
        found = [
            time.monotonic()
            for line in process.stderr
            if line.startswith("error[") and "sqrt" in line
        ]
        return [*map(float, process.stdout)], found


def main():
    starts, _ = run([], "all")
    step = statistics.median(b - a for a, b in itertools.pairwise(starts))
    print(f"fault to finding, where a plain step takes {step:.2f} s:")
    for experiments, label in (("none", "experiments aside"), ("all", "with its proved fix")):
        runs = [run(["-m", "firstfault", "run"], experiments) for _ in range(ROUNDS)]
        took = statistics.median(found[0] - starts[-1] for starts, found in runs)
        print(f"  {label:<19} {took:.1f} s, or {took / step:.0f} plain steps", flush=True)


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
