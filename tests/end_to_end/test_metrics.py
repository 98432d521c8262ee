"""metrics.csv and --progress agree with what the program computes itself."""

import csv

import pytest
from harness import PROGRAMS, warm_watch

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
            print(len(losses) - 1, epoch, losses[-1], *averages, norm, scheduler.get_last_lr()[0], 0)
        scheduler.step()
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
    *_, before, last = rows_of(warm_watch(tmp_path, PROGRAMS / "forward/faulty.py"))

    assert (last["step"], last["epoch"], last["gradient_norm"]) == ("7", "", "nan")
    assert (last["loss"], last["running_average"]) == ("inf", before["running_average"])
