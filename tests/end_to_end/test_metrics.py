"""metrics.csv and --progress agree with what the program computes itself."""

import csv
import json

import pytest
from end_to_end.test_device_waits import COUNTING, SET_UP, UNAUDITED
from support.harness import PROGRAMS, firstfault, warm_watch

PRINTS_ITS_OWN = """
    import torch
    from torch.utils.data import DataLoader
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader, losses = DataLoader(torch.randn(120, 4), batch_size=2), []
    for epoch in range(3):
        for x in loader:
            optimizer.zero_grad()
            loss = (model(x) - 3).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
            averages = (sum(part) / len(part) for part in (losses[-100:], losses[60 * epoch :]))
            print(len(losses) - 1, epoch, losses[-1], *averages, norm, scheduler.get_last_lr()[0], 0, norm)
        scheduler.step()
"""

CLIPS = """
    import torch
    from torch import nn
    from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    everything, first = list(model.parameters()), list(model[0].parameters())
    optimizers = [torch.optim.SGD(part.parameters(), 1e-4, fused=True) for part in model]
    norm_of = lambda parameters: get_total_norm([p.grad for p in parameters])
    ways = [
        lambda: clip_grad_norm_(model.parameters(), 1.0).zero_(),
        lambda: clip_grad_norm_(everything, max_norm=1e9),
        lambda: clip_grad_norm_(first[0], 0.5),
        lambda: [clip_grad_norm_(p, 0.5) for p in everything],
        lambda: [clip_grad_norm_(first, 2), clip_grad_norm_(everything, 0.1, norm_type="inf")],
        lambda: clip_grad_value_(model.parameters(), 0.1),
        lambda: [clip_grad_norm_(everything, 3), clip_grad_value_(first, 0.1), clip_grad_norm_(everything, 0.1)],
        lambda: clip_grads_with_norm_(model.parameters(), 1.0, norm_of(everything)),
        lambda: None,
    ]
    lines = []
    for scaler in (torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu")):
        for clip in ways:
            model.zero_grad(set_to_none=False)
            scaler.scale((model(100 * torch.randn(8, 4)) - 5).square().mean()).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            before = [norm_of(part.parameters()) for part in model]
            clip()
            lines += zip(before, [norm_of(part.parameters()) for part in model])
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            clip_grad_norm_(everything, 1e-3)  # Too late for this update, and not the next one's.
    for before, after in lines:
        print(before.item(), after.item())
"""


def rows_of(run):
    with open(run.folder / "out/metrics.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_every_column_is_what_the_program_would_have_logged(tmp_path):
    run = warm_watch(tmp_path, PRINTS_ITS_OWN, "--progress")

    expected = [[*map(float, line.split())] for line in run.stdout.splitlines()]
    assert [[*map(float, row.values())] for row in rows_of(run)] == [
        pytest.approx(row, rel=1e-5) for row in expected
    ]
    last = expected[-1]
    assert (
        f"epoch 2, step 179: average loss {last[3]:.4g} in the last 100 steps, {last[4]:.4g} in "
        "this epoch" in run.stderr
    )


def test_failing_step_is_the_last_row_and_spoils_no_average(tmp_path):
    *_, before, last = rows_of(
        warm_watch(tmp_path, PROGRAMS / "forward/faulty.py", "--on-fault", "stop")
    )

    assert (last["step"], last["epoch"], last["gradient_norm"]) == ("7", "", "nan")
    assert (last["loss"], last["running_average"]) == ("inf", before["running_average"])


@pytest.mark.parametrize("options", [[], ["--like-cuda"]], ids=["cpu", "like cuda"])
def test_norm_before_clipping_is_what_the_program_measures(tmp_path, options):
    run = warm_watch(tmp_path, CLIPS, *options)

    columns = ("gradient_norm_before_clipping", "gradient_norm")
    expected = [[*map(float, line.split())] for line in run.stdout.splitlines()]
    assert len(expected) == 36 and expected[0][0] > 1000 > 1 > expected[0][1], run.stderr
    assert [[float(row[name]) for name in columns] for row in rows_of(run)] == [
        pytest.approx(pair, rel=1e-4) for pair in expected
    ]
    if not options:
        assert "before clipping" in firstfault(tmp_path, "report", "out", "--format", "html").stdout


@pytest.mark.parametrize(("fused", "waits"), [(True, 0), (False, 1)])
def test_clipping_adds_no_wait_for_the_device(tmp_path, fused, waits):
    clips = "nn.utils.clip_grad_norm_(model.parameters(), 0.1); nn.utils.clip_grad_value_(model[1].bias, 0.01)"
    optimizer = f"AdamW(model.parameters(), fused={fused})"
    program = SET_UP.format(device="cpu", optimizer=optimizer, scaled=False) + COUNTING

    clipping = program.replace("scaler.step", f"{clips}; scaler.step")
    run = warm_watch(tmp_path, clipping, "--like-cuda", "--on-fault", "stop")

    assert set(json.loads(run.stdout)[UNAUDITED]) == {waits}
    assert all(float(row["gradient_norm_before_clipping"]) > 0.11 for row in rows_of(run))
