"""What fingerprints add to a step under `run`, and how long `firstfault diff` takes.

Their share is smaller than the noise between two processes, so it is timed inside one: the CPU time
spent on them, over that of as many plain steps. That includes what is done once.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = {"mlp": 3000, "actor-critic": 1000, "gru": 150, "gpt": 30}
PARTS_AT = {"mlp": 10_000, "gpt": 40}
FIRSTFAULT = [sys.executable, "-m", "firstfault"]


def train(workload, steps, changed_at):
    import torch
    from workloads import WORKLOADS

    spent = time_fingerprints() if "firstfault.training.fingerprints" in sys.modules else [0.0]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, loss = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    start = time.process_time()
    for step in range(steps):
        optimizer.zero_grad()
        (loss() * 2 if step >= changed_at else loss()).backward()
        optimizer.step()
    print(time.process_time() - start, spent[0])


def time_fingerprints():
    from firstfault.training.fingerprints import Fingerprinter

    spent = [0.0]

    def timed(method):
        def call(*args):
            start = time.process_time()
            method(*args)
            spent[0] += time.process_time() - start

        return call

    for name in ("before_update", "after_update", "_on_inputs"):
        setattr(Fingerprinter, name, timed(getattr(Fingerprinter, name)))
    return spent


def run(words, folder):
    """With the seconds that it took."""
    start = time.perf_counter()
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    return time.perf_counter() - start, done


def program(workload, steps, changed_at):
    return [str(Path(__file__).resolve()), "--train", workload, str(steps), str(changed_at)]


def fingerprints(folder):
    for workload, steps in STEPS.items():
        words = program(workload, steps, steps)
        plain = float(run([sys.executable, *words], folder)[1].stdout.split()[0])
        spent = float(run([*FIRSTFAULT, "run", *words], folder)[1].stdout.split()[1])
        print(f"{workload}: fingerprints add {spent / plain:.3f} over {steps} steps", flush=True)


def diagnosis(folder):
    for workload, update in PARTS_AT.items():
        for name, changed_at in (("before", 10**9), ("after", update)):
            call = f"train({workload!r}, 10**9, {changed_at})"
            text = f"import sys\nsys.path.append({str(Path(__file__).parent.resolve())!r})\n"
            Path(folder, f"{name}.py").write_text(f"{text}from diff_cost import train\n{call}\n")
        start_up = run([sys.executable, *program(workload, 0, 0)], folder)[0]
        plain = run([sys.executable, *program(workload, update + 1, update)], folder)[0] - start_up
        whole, done = run([*FIRSTFAULT, "diff", "before.py", "after.py"], folder)
        assert f"part at update {update}." in done.stderr, done.stderr
        runs = (whole - 4 * start_up) / (2 * plain)
        print(f"{workload}: {whole:.0f} s, or {runs:.1f} plain runs of each and 4 start-ups")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    if given := parser.parse_args().train:
        train(given[0], int(given[1]), int(given[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            fingerprints(scratch)
            diagnosis(scratch)
