"""Drift, shared data and a repeated shuffle: faulty jobs, their fixed twin, and look-alikes."""

from support.harness import text_of
from support.jobs import SHARD, alarms_of, forked, script, weights_of

HEAD = "head = nn.Linear(3, 3)\noptimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=0.01)"
AVERAGE_GRADIENTS = """
    loss.backward()
    for p in net.parameters():
        dist.all_reduce(p.grad)
        p.grad /= size
"""
NO_SYNC = """
    with model.no_sync():
        loss = F.cross_entropy(model(x), y)
        loss.backward()
"""
WHOLE_SET = "loader = DataLoader(dataset, batch_size=8, shuffle=True)"
DRIFT, SAME_DATA = "distributed/drift", "distributed/same-data"

# The rule, part of the line that is blamed, the step, words of the finding, and the script.
FAULTY = {
    "bypass": (DRIFT, "model.module(x)", 0, "bypasses", script(forward="loss = F.cross_entropy(model.module(x), y)")),
    "no_sync": (DRIFT, "model(x)", 0, "no_sync", script(forward=NO_SYNC, backward="pass")),
    "head_outside": (DRIFT, "head = ", 0, "`head.weight`", script(optimizer=HEAD, forward="loss = F.cross_entropy(head(model(x)), y)")),
    "added_late": (DRIFT, "net.append", 0, "added after", script(wrap="model = DDP(net)\nnet.append(nn.Linear(3, 3))")),
    "unfrozen_late": (DRIFT, "requires_grad_(True)", 6, "unfrozen after", script(
        wrap="net[0].requires_grad_(False)\nmodel = DDP(net)", optimizer="optimizer = torch.optim.Adam(net[3].parameters(), lr=0.01)",
        between="if epoch == 0: optimizer.add_param_group({'params': net[0].requires_grad_(True).parameters()})")),
    "never_wrapped": (DRIFT, "net = ", 0, "Wrap the model", script(wrap="model = net")),
    "loaded_on_one": (DRIFT, "load_state_dict", 0, "overwritten on rank 0", script(wrap="model = DDP(net)\nif rank == 0: net.load_state_dict({k: v * 2 for k, v in net.state_dict().items()})")),
    "cast_after_wrapping": (DRIFT, "double()", 0, "gradients are not averaged", script(wrap="model = DDP(net)\nmodel.double().float()")),
    "loaded_alike_and_bypassed": (DRIFT, "model.module(x)", 0, "bypasses", script(
        wrap="model = DDP(net)\nnet.load_state_dict({k: v * 2 for k, v in net.state_dict().items()})", forward="loss = F.cross_entropy(model.module(x), y)")),
    "scheduled_on_one": (DRIFT, "schedule.step", 6, "0.005 on rank 0", script(
        optimizer="optimizer = torch.optim.Adam(model.parameters(), lr=0.01)\nschedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)",
        between="if rank == 0: schedule.step()")),
    "skipped_on_one": (DRIFT, "optimizer.step", 9, "skipped a step", script(update="if (rank, step) != (1, 9): optimizer.step()")),
    "own_seeds_by_hand": (DRIFT, "net = ", 0, "initial weights", script(data="torch.manual_seed(rank)", wrap="model = net", backward=AVERAGE_GRADIENTS)),
    "no_sampler": (SAME_DATA, "DataLoader(", 0, "DistributedSampler", script(loader=WHOLE_SET)),
    "no_sampler_sharded": (SAME_DATA, "DataLoader(", 0, "identical", script(loader=WHOLE_SET, wrap=SHARD)),
    "same_samples_own_noise": (SAME_DATA, "DataLoader(", 0, "identical", script(
        loader="loader = DataLoader(dataset, batch_size=8)", wrap="model = DDP(net)\ntorch.manual_seed(rank)",
        forward="loss = F.cross_entropy(model(x + torch.randn_like(x)), y)")),
    "no_set_epoch": ("distributed/same-shuffle", "DataLoader(", 7, "set_epoch", script(shuffle="pass")),
}  # fmt: skip

HEALTHY = {
    "fixed": script(),
    "sharded": script(wrap=SHARD, backward="loss.backward()\nnn.utils.clip_grad_norm_(model.parameters(), 0.1)",
        between="model.eval()\nwith torch.no_grad(): model(inputs)\nmodel.train()", end="model.reshard()\nweights = [p.full_tensor() for p in net.parameters()]"),
    "accumulates": script(backward="pass", update="if step % 2: optimizer.step(); optimizer.zero_grad()", forward="""
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            F.cross_entropy(model(x), y).backward()
    """).replace("        optimizer.zero_grad()\n", ""),
    "local_sgd": script(forward=NO_SYNC, backward="pass", after="""
        if step % 5 == 0:
            for p in net.parameters():
                dist.all_reduce(p.data)
                p.data /= size
    """),
    "averages_by_hand": script(wrap="model = net", backward=AVERAGE_GRADIENTS),
    "ensemble": script(data="torch.manual_seed(rank)", wrap="model = net", loader="loader = DataLoader(dataset, batch_size=8)"),
    "slices_a_shared_batch": script(loader="loader = DataLoader(dataset, batch_size=8)", forward="loss = F.cross_entropy(model(x[rank::size]), y[rank::size])"),
    "own_targets": script(loader="loader = DataLoader(dataset, batch_size=8)", forward="loss = F.cross_entropy(model(x), (y + rank) % 3)"),
    "own_classes": script(optimizer=HEAD, forward="""
        import torch.distributed.nn
        features = torch.cat(torch.distributed.nn.all_gather(model(x)))
        loss = F.cross_entropy(head(features), (y.repeat(size) + rank) % 3)
    """),
    "own_experts": script(wrap="DDP._set_params_and_buffers_to_ignore_for_model(net, ['3.weight', '3.bias'])\nmodel = DDP(net)"),
    "zero": script(optimizer="from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\noptimizer = Zero(model.parameters(), torch.optim.Adam, lr=0.01)"),
    "uneven_with_join": script(epochs="joined = model.join()\njoined.__enter__()\nfor epoch in range(1):", loop="for x, y in list(loader)[: 3 + 2 * rank]:",
        end="joined.__exit__(None, None, None)\nweights = list(net.parameters())"),
    "rank_0_evaluates_and_reloads": script(between="if rank == 0:\n    net.eval()\n    with torch.no_grad(): net(inputs)\n    net.train()\ndist.barrier()",
        after="dist.all_reduce(loss.detach())", leave="if rank == 0: net.load_state_dict({k: v * 2 for k, v in net.state_dict().items()})\ndist.barrier()"),
    "tensor_parallel": script(loader="loader = DataLoader(dataset, batch_size=8)", wrap="""
        from torch.distributed.tensor import parallel
        plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(net, dist.init_device_mesh("cpu", (size,)), plan)
    """),
}  # fmt: skip


def test_each_fault_gets_one_warning_at_its_line_and_step(tmp_path):
    run = forked(tmp_path, {name: case[-1] for name, case in FAULTY.items()}, 2)

    assert run.status == 0, run.stderr
    for name, (rule, line, step, words, _) in FAULTY.items():
        found = alarms_of(run, name)
        assert [(f["rule"], f["step"]) for f in found] == [(rule, step)], name
        assert line in found[0]["location"]["source"] and words in text_of(found[0]), name
    assert len(run.alarms) == len(FAULTY)


def test_healthy_jobs_keep_their_bits_and_raise_no_alarm(tmp_path):
    expected = forked(tmp_path / "plain", HEALTHY, 2, watched=False)
    assert expected.status == 0, expected.stderr

    run = forked(tmp_path / "watched", HEALTHY, 2)

    assert run.report["environment"]["internal_error"] is None
    assert (run.status, run.report["findings"]) == (0, []), run.stderr
    for name in HEALTHY:  # In PyTorch 2.9 gloo prints too, and the ranks' words mingle.
        assert weights_of(run, name) == weights_of(expected, name) != {}
    states = {check["rule"]: check["state"] for check in run.report["checks"]}
    assert {state for rule, state in states.items() if "distributed/" in rule} == {"passed"}
