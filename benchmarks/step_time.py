"""Step time and peak memory under firstfault and its peers, beside the plain program.

Each watcher has its own process. They take turns in short bursts, so that a drift in the machine's
speed hits all alike. The figure is the median of the bursts' ratios to the plain one; the ratio of
the sums, which pays for every audit but also for every hiccup of the machine, follows in brackets.
"""

import argparse
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time

BURST_STEPS = {"mlp": 100, "gru": 8, "gpt": 1, "resnet": 1, "trainer": 1}
WATCHERS = ["firstfault", "grad-norm", "underflow-overflow", "detect-anomaly"]
WARM_UP_STEPS = 10


def turns(workload, device):
    """Advance this after each step. It answers each line of input with a burst's figures."""
    import torch

    yield from range(WARM_UP_STEPS - 1)
    print("ready", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        yield from range(BURST_STEPS[workload])
        if device != "cpu":
            torch.accelerator.synchronize()
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(time.perf_counter() - start, peak_mib, flush=True)
    sys.exit()


def serve(workload, watcher, device, fused):
    import torch
    from workloads import WORKLOADS

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, draw_loss = WORKLOADS[workload](device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused or None)
    torch.autograd.set_detect_anomaly(watcher == "detect-anomaly")
    if watcher == "underflow-overflow":
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model)

    def check_norm():
        if watcher == "grad-norm":
            gradients = [parameter.grad for parameter in model.parameters()]
            torch.nn.utils.get_total_norm(gradients, error_if_nonfinite=True)

    turn = turns(workload, device)
    if workload == "trainer":
        run_trainer(model, optimizer, device, check_norm, turn)
    while True:
        optimizer.zero_grad()
        draw_loss().backward()
        check_norm()
        optimizer.step()
        next(turn)


def run_trainer(model, optimizer, device, check_norm, turn):
    import torch
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Turns(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            check_norm()

        def on_step_end(self, *args, **kwargs):
            next(turn)

    arguments = TrainingArguments(
        "trainer",
        max_steps=10**6,
        per_device_train_batch_size=4,
        use_cpu=device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2000, (4096, 128))]
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Turns())
    trainer.train()


def measure(workload, watchers, options):
    """For each watcher, each burst's seconds and the peak memory after it."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:

        def answer(server):
            return server.stdout.readline() or (log.seek(0), sys.exit(log.read()))

        def burst(server):
            print(file=server.stdin, flush=True)
            return tuple(map(float, answer(server).split()))

        servers, pipes = {}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        for watcher in ["plain", *watchers]:
            launcher = ["-m", "firstfault", "run"] * (watcher == "firstfault")
            settings = ["--device", options.device, *["--fused"] * options.fused]
            command = [sys.executable, *launcher, __file__, "--serve", workload, watcher, *settings]
            servers[watcher] = subprocess.Popen(command, cwd=folder, text=True, **pipes)
        for server in servers.values():
            answer(server)
        bursts = {name: [] for name in servers}
        for _, (name, server) in itertools.product(range(options.rounds), servers.items()):
            bursts[name].append(burst(server))
        for server in servers.values():
            server.communicate()
    return bursts


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=BURST_STEPS)
    parser.add_argument("--watcher", action="append", choices=WATCHERS)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--fused", action="store_true", help="use AdamW's fused kernel")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.serve:
        serve(*options.serve, options.device, options.fused)
    for workload in options.workload or BURST_STEPS:
        bursts = measure(workload, options.watcher or WATCHERS, options)
        plain, plain_peaks = zip(*bursts.pop("plain"), strict=True)
        step_ms = 1000 * statistics.median(plain) / BURST_STEPS[workload]
        print(f"{workload}: plain {step_ms:.1f} ms, {plain_peaks[-1]:.0f} MiB")
        for watcher, figures in bursts.items():
            times, peaks = zip(*figures, strict=True)
            ratio = statistics.median(t / p for t, p in zip(times, plain, strict=True))
            print(
                f"  {watcher:<19} {ratio:.2f} ({sum(times) / sum(plain):.2f})"
                f"  {peaks[-1] - plain_peaks[-1]:+.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
