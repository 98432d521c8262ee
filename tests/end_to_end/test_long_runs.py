"""A fault that recurs at every step fills neither files nor memory."""

import json

import pytest
from support.harness import warm_watch

RECURRING = """
    import gc, json, os, sys, torch
    from firstfault.storage import metrics
    from firstfault.watched import bootstrap
    metrics._FLUSH_SECONDS = 0  # Or the count of objects would depend on the machine's speed.
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scaler, ids, sizes = torch.amp.GradScaler("cpu"), torch.tensor([0, 2]), []

    def update(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def bad():
        return (model(ids).square().mean() - 1e3).sqrt()

    def ruin():
        update(bad())

    def bad_term():
        update(model(ids).square().mean() + bad().detach())

    def bad_evaluation():
        with torch.no_grad():
            print("score", bad().item(), file=sys.stderr)

    def skipped_by_scaler():
        optimizer.zero_grad()
        scaler.scale(bad()).backward()
        scaler.step(optimizer)
        scaler.update()

    def late_clipping():
        update(100 * model(ids).mean().sin())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def bad_index():
        try:
            update(model(ids + 2).mean())
        except IndexError:
            pass

    for step in range(1, {steps} + 1):
        {fault}()
        if step in ({steps} // 4, {steps}):
            gc.collect()
            events = bootstrap.current.channel.stem + ".events"
            sizes.append([os.path.getsize(events), len(gc.get_objects())])
    print(json.dumps(sizes))
"""


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("ruin", ["--on-fault", "continue"]),
        ("bad_term", []),
        ("bad_evaluation", []),
        ("skipped_by_scaler", []),
        ("late_clipping", []),
        ("bad_index", ["--like-cuda"]),
    ],
)
def test_recurring_fault_leaves_files_and_memory_bounded(tmp_path, fault, options):
    run = warm_watch(tmp_path, RECURRING.format(fault=fault, steps=1200), *options)

    (early_bytes, early_objects), (late_bytes, late_objects) = json.loads(run.stdout)
    assert late_bytes - early_bytes < 1000  # A line at each step would add 50,000.
    assert late_objects - early_objects < 800  # One object at each would add 900.
    assert 1 <= len(run.report["findings"]) <= 2
    assert (tmp_path / "out/report.json").stat().st_size < 100_000
    assert run.report["outcome"]["complete"]
