"""Every rank goes on from a checkpoint with its own random state."""

import pytest
from support.jobs import SHARD, forked, script, weights_of

PREPARES = """
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    torch.manual_seed(rank)
"""
RESUMES = """
    import firstfault
    done = firstfault.restore("saved/epoch-0002", model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in range(done.epochs, 3):
"""


@pytest.mark.parametrize("wrap", ["model = DDP(net)", SHARD], ids=["replicas", "shards"])
def test_job_resumes_to_the_same_bits(tmp_path, wrap):
    lines = {"wrap": wrap, "optimizer": PREPARES, "between": "scheduler.step()"}
    whole = script(epochs="for epoch in range(3):", **lines)

    saved = forked(tmp_path, {"whole": whole}, 2, "--checkpoint-dir", "saved")
    resumed = forked(tmp_path, {"resumed": script(epochs=RESUMES, **lines)}, 2, watched=False)

    assert "warning" not in saved.stderr
    assert weights_of(resumed, "resumed") == weights_of(saved, "whole") != {}, resumed.stderr
