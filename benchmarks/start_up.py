"""The time that firstfault adds to a whole run of ten tiny steps, the first audits included.

Importing PyTorch takes seconds and varies by more than we add, so that part is timed inside each
run and left out, apart from the time that we take to attach at its end. The garbage collector
is off: both programs make as many full collections, but chance puts one of them in the timed part.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 9
PROGRAM = """
import gc, sys, time
gc.disable()
class AtEndOfTorch:
    def find_spec(name, *_):
        if name == "firstfault.frameworks.torch":
            marks.append(time.perf_counter())
sys.meta_path.insert(0, AtEndOfTorch)
marks = [time.perf_counter()]
import torch
marks += [time.perf_counter()] * (3 - len(marks))
import torch._dynamo  # As the first optimizer does.
print(marks[1] - marks[0] + time.perf_counter() - marks[2], flush=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(torch.randn(3, 4)), torch.randn(3, 1)).backward()
    optimizer.step()
"""


def timed(folder, launcher):
    """Seconds in all, and without PyTorch's imports."""
    variables = {name: value for name, value in os.environ.items() if "BYTECODE" not in name}
    command = [sys.executable, *launcher, "train.py"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True)
    whole = time.perf_counter() - start
    return whole, whole - float(done.stdout)


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(PROGRAM)
        launchers = ([], ["-m", "firstfault", "run"])
        rounds = [[timed(folder, launcher) for launcher in launchers] for _ in range(ROUNDS + 1)]
    pairs = rounds[1:]  # The first compiles the byte code.
    whole = statistics.median(plain[0] for plain, _ in pairs)
    added = statistics.median(watched[1] - plain[1] for plain, watched in pairs)
    print(f"start-up: {added:.2f} s added to {whole:.2f} s, a ratio of {1 + added / whole:.2f}")


if __name__ == "__main__":
    main()
