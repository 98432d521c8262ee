"""A NaN that one rank makes and all receive."""

import json

import pytest
from support.harness import ROOT, STOPPED, text_of
from support.jobs import SHARD, alarms_of, forked, script, watch_torchrun, weights_of

# The second sample that rank `size - 2` or, of two, rank 1 draws at step 3.
PLANT = """
    culprit = max(1, size - 2)
    sample = list(DistributedSampler(inputs, size, culprit))[3 * 8 + 1]
    inputs[sample, 2] = {}
    if rank == 0: print("sample", sample, flush=True)
"""
BAD_DATA, A_ZERO = PLANT.format("float('nan')"), PLANT.format("0.0")
TAKES_LOG = """
    class Log(nn.Module):
        def forward(self, x):
            return x.log()
    net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 3))
    net[0].register_forward_pre_hook(lambda _, args: Log()(*args))
"""
# As Lightning's `sync_dist` does. Rank 0 counts no sample, so alone it would divide by zero.
TALKS = """
    class Talker(nn.Sequential):
        def forward(self, x):
            count = torch.tensor(float(rank))
            dist.all_reduce(count)
            return super().forward(x) / count
    net = Talker(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 3))
"""
# Deterministic mode fills new memory with NaN, so a buffer that the replay leaves unwritten shows.
GATHERS = """
    from torch.distributed.nn import all_gather
    torch.use_deterministic_algorithms(True)
    loss = F.cross_entropy(torch.cat(all_gather(model(x))), y.repeat(size))
"""
RECEIVES = """
    torch.use_deterministic_algorithms(True)
    class Receiver(nn.Sequential):
        def forward(self, x):
            scale = x.mean() if rank == 1 else torch.empty(())
            {}
            return super().forward(x) * scale
    net = Receiver(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 3))
"""
ONE_SHARD = """
    net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 3))
    def widen(module, args, output):
        is_culprit = rank == 1 and step == 3
        return output + (module.bias[0] - module.bias[0].detach() + (not is_culprit)).sqrt()
    net[3].register_forward_hook(widen)
"""


def sample_of(run):
    return next(line for line in run.stdout.splitlines() if line.startswith("sample"))


@pytest.mark.parametrize(
    ("wrap", "options", "status"),
    [("model = DDP(net)", ["--on-fault", "stop"], STOPPED), (SHARD, [], 0)],
    ids=["DDP", "FSDP2"],
)
def test_one_of_four_ranks_is_named_with_its_sample(tmp_path, wrap, options, status):
    text = script(data=A_ZERO, net=TAKES_LOG, wrap=wrap)

    if wrap == SHARD:
        run = forked(tmp_path, {"train": text}, 4, *options)
    else:
        run = watch_torchrun(tmp_path, text, 4, *options)

    finding = run.finding
    assert (run.status, finding["rule"], finding["ranks"]) == (status, "nonfinite/backward", [2])
    assert (finding["op"], finding["step"], finding["count"]) == ("log", 3, 1)
    assert f"position 1 of the batch, {sample_of(run)} " in finding["cause"]
    assert "finite on ranks 0, 1 and 3" in finding["cause"]
    assert finding["fix"]["verified"] and finding["capsule"] and "load" in finding["saved"]
    assert run.stderr.count("error[") == 1 and "step 3, rank 2" in run.stderr
    assert run.report["watched"]["ranks"] == 4


def test_ruined_job_ends_as_it_would_alone(tmp_path):
    jobs = {
        "replicated": script(data=BAD_DATA),
        "sharded": script(data=BAD_DATA, wrap=SHARD),
    }

    run = forked(tmp_path, jobs, 2)

    assert run.status == 0, run.stderr
    for name in jobs:
        assert [(f["ranks"], f["step"]) for f in alarms_of(run, name)] == [([1], 3)]
        assert ["nan" in weights for weights in weights_of(run, name).values()] == [True, True]


def test_nobody_waits_for_a_rank_that_has_detached(tmp_path):
    # With no end to their patience, a meeting that waits for rank 0 would hang the job.
    detaches = """
        stands_still = type("Clock", (), {"monotonic": float, "sleep": time.sleep})
        sys.modules["firstfault.frameworks.torch.ranks.exchange"].time = stands_still
        if rank == 0:
            sys.modules["firstfault.training.history"].History.__getattribute__ = None
    """

    run = forked(tmp_path, {"train": script(data=BAD_DATA, wrap=SHARD, after=detaches)}, 2)

    assert (run.status, sorted(weights_of(run, "train"))) == (0, [0, 1]), run.stderr
    assert run.report["environment"]["internal_error"] and not run.report["outcome"]["complete"]


def test_skip_drops_the_update_on_every_rank(tmp_path):
    jobs = {
        "replicated": script(data=BAD_DATA, epochs="for epoch in range(1):"),
        "compiled": script(data=BAD_DATA, epochs="for epoch in range(1):", wrap="model = torch.compile(DDP(net), backend='eager')"),
        "sharded": script(data=BAD_DATA, epochs="for epoch in range(1):", wrap=SHARD),
        "talks": script(data=BAD_DATA, epochs="for epoch in range(1):", net=TALKS),
        "gathers": script(data=BAD_DATA, epochs="for epoch in range(1):", forward=GATHERS),
        "one_shard": script(net=ONE_SHARD, wrap=SHARD),
    }  # fmt: skip
    by_hand = script(update="if step != 3: optimizer.step()", epochs="for epoch in range(1):")

    run = forked(tmp_path, {**jobs, "by_hand": by_hand}, 2, "--on-fault", "skip")

    assert run.status == 0, run.stderr
    expected = weights_of(run, "by_hand")
    assert weights_of(run, "replicated") == expected and expected[0] == expected[1]
    for name in jobs:
        (finding,), weights = alarms_of(run, name), weights_of(run, name)
        assert (finding["ranks"], finding["step"], finding["reproduced"]) == ([1], 3, True), name
        assert weights[0] == weights[1] and "nan" not in weights[0]
    assert sample_of(run) in text_of(alarms_of(run, "sharded")[0])
    assert [i["step"] for i in run.report["interventions"]] == [3] * len(jobs)


def test_rank_is_not_blamed_for_a_buffer_that_another_fills(tmp_path):
    ways = {
        "broadcast": "dist.broadcast(scale, 1)",
        "recv": "dist.send(scale, 0) if rank == 1 else dist.recv(scale, 1)",
        "scatter": "own, scale = scale, torch.empty(()); dist.scatter(scale, [own, own] if rank else None, 1)",
    }
    jobs = {
        name: script(data=BAD_DATA, epochs="for epoch in range(1):", net=RECEIVES.format(way))
        for name, way in ways.items()
    }

    run = forked(tmp_path, jobs, 2, "--on-fault", "skip")

    blamed = {name: [(f["rule"], f["ranks"]) for f in alarms_of(run, name)] for name in jobs}
    assert blamed == {name: [("nonfinite/input", [1])] for name in jobs}


def test_repair_protects_later_steps_and_keeps_replicas_equal(tmp_path):
    often = script(data="inputs[::3, 2] = 0", net=TAKES_LOG)
    jobs = {"replicated": often, "sharded": often.replace("model = DDP(net)", SHARD)}

    run = forked(tmp_path, jobs, 2, "--on-fault", "repair")

    assert run.status == 0, run.stderr
    assert [(i["action"], i["step"]) for i in run.report["interventions"]] == [("repair", 0)] * 2
    for name in jobs:
        weights = weights_of(run, name)
        assert weights[0] == weights[1] and "nan" not in weights[0]


def test_deep_does_not_blame_the_buffer_that_the_all_reduce_filled(tmp_path):
    run = forked(tmp_path, {"train": script(data=A_ZERO, net=TAKES_LOG)}, 2, "--deep")

    assert (run.finding["op"], run.finding["ranks"]) == ("log", [1])


def test_rank_that_is_alone_with_its_fault_stops_and_does_not_hang(tmp_path):
    alone = script(
        data=BAD_DATA + "    torch.manual_seed(rank)",
        wrap="model = net",
        leave="pass",
        between="break",
    )

    run = forked(tmp_path, {"alone": alone}, 2, "--on-fault", "stop")

    assert (run.status, run.finding["ranks"]) == (STOPPED, [1])
    assert list(weights_of(run, "alone")) == [0]


def test_sharded_state_loads_with_the_lines_that_are_printed(tmp_path):
    saving = ("--checkpoint-dir", "saved", "--checkpoint-every", "1", "--keep", "2")
    stopped = forked(tmp_path, {"train": script(data=BAD_DATA, wrap=SHARD)}, 2, *saving)
    lines = stopped.finding["saved"].partition("\n")[2]
    never = "for epoch in range(0):"
    kept = lines.replace("out/last-clean", "saved/step-000003")
    stored = lines.replace("out/last-clean", str(ROOT / "tests/formats/checkpoint-2"))
    jobs = {
        "resumed": script(wrap=SHARD, epochs=f"{lines}\n    {never}"),
        "kept": script(wrap=SHARD, epochs=f"{kept}\n    {never}"),
        "stored": script(wrap=SHARD, epochs=f"{stored}\n    {never}"),
        "three_steps": script(wrap=SHARD, after="if step == 3: break", between="break"),
    }

    run = forked(tmp_path, jobs, 2, watched=False)

    assert run.status == 0, run.stderr
    assert weights_of(run, "resumed") == weights_of(run, "kept") == weights_of(run, "three_steps")
    then, now = (json.loads(weights_of(run, name)[0]) for name in ("stored", "three_steps"))
    assert then == pytest.approx(now, abs=1e-4)  # It was written on another CPU.
    assert sorted(p.name for p in (tmp_path / "saved").iterdir()) == ["step-000002", "step-000003"]
    assert json.loads((tmp_path / "saved/step-000003/checkpoint.json").read_text())["format"] == 2
