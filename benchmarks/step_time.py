"""Step time under firstfault and its peers, as ratios to the plain program.

Each watcher has its own process. They take turns in short bursts, so that a drift in the machine's
speed hits all alike; the figure is the median over the rounds of a burst's ratio to the plain one.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

BURST_STEPS = {"mlp": 100, "gru": 8, "gpt": 1}
WATCHERS = ["firstfault", "grad-norm", "detect-anomaly"]


def serve(workload, watcher, device):
    import torch
    from workloads import WORKLOADS

    torch.manual_seed(0)
    torch.set_num_threads(1)
    if device != "cpu":
        torch.set_default_device(device)
    model, draw_loss = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.autograd.set_detect_anomaly(watcher == "detect-anomaly")
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(BURST_STEPS[workload]):
            optimizer.zero_grad()
            draw_loss().backward()
            if watcher == "grad-norm":
                gradients = [parameter.grad for parameter in model.parameters()]
                torch.nn.utils.get_total_norm(gradients, error_if_nonfinite=True)
            optimizer.step()
        if device != "cpu":
            torch.accelerator.synchronize()
        print(time.perf_counter() - start, flush=True)


def measure(workload, watchers, rounds, device):
    with tempfile.TemporaryDirectory() as folder:
        servers = {}
        for watcher in ["plain", *watchers]:
            launcher = ["-m", "firstfault", "run", "--out", folder] * (watcher == "firstfault")
            command = [sys.executable, *launcher, __file__, "--serve", workload, watcher, device]
            pipe = subprocess.PIPE
            servers[watcher] = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, text=True
            )

        def burst(server):
            print(file=server.stdin, flush=True)
            return float(server.stdout.readline() or sys.exit(server.stderr.read()))

        timed = [
            {name: burst(server) for name, server in servers.items()} for _ in range(rounds + 2)
        ][2:]
        for server in servers.values():
            server.communicate()
    plain = statistics.median(times["plain"] for times in timed) / BURST_STEPS[workload]
    return plain, {w: statistics.median(t[w] / t["plain"] for t in timed) for w in watchers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=BURST_STEPS)
    parser.add_argument("--watcher", action="append", choices=WATCHERS)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
        return
    for workload in options.workload or BURST_STEPS:
        plain, ratios = measure(
            workload, options.watcher or WATCHERS, options.rounds, options.device
        )
        shown = "  ".join(f"{watcher} {ratio:.2f}" for watcher, ratio in ratios.items())
        print(f"{workload}  plain {plain * 1000:.1f} ms  {shown}", flush=True)


if __name__ == "__main__":
    main()
