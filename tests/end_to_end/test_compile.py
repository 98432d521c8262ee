"""torch.compile: watching changes neither the graphs nor the bits, and a NaN is still located."""

from support.harness import warm_plain, watch

GPT_2 = """
    import hashlib, os, torch
    from torch._dynamo.utils import counters
    from transformers import GPT2Config, GPT2LMHeadModel
    from torch._inductor import config
    config.cpp.vec_isa_ok, config.compile_threads = False, 1  # Spares most of the compiler's time.
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8, use_cache=False))
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(21):
        if step == 20:
            weights = torch.cat([p.detach().flatten() for p in model.parameters()])
            graphs = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
            print(graphs, counters["frames"]["total"], hashlib.sha256(weights.numpy()).hexdigest())
            with torch.no_grad():
                model.transformer.h[0].mlp.c_fc.weight[3, 5] = float("nan")
        tokens = torch.randint(32, (2, 8))
        optimizer.zero_grad()
        compiled(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
"""

WAYS_TO_COMPILE = """
    import torch, torch.nn.functional as F
    from torch import nn
    from torch._dynamo.utils import counters
    def compile_(function, **options):
        return torch.compile(function, backend="eager", **options)
    for way in ["in place", "function", "loss", "each layer", "whole step", "optimizer", "inner"]:
        torch.manual_seed(0); torch._dynamo.reset(); counters.clear()
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        forward, criterion, update = net, F.cross_entropy, optimizer.step
        def train(x, y):
            optimizer.zero_grad()
            criterion(forward(x), y).backward()
            update()
        if way == "in place": net.compile(backend="eager")
        if way == "function": forward = compile_(lambda x: net(x * 2), fullgraph=True)
        if way == "loss": criterion = compile_(lambda a, b: F.cross_entropy(a, b), fullgraph=True)
        if way == "each layer": forward = nn.Sequential(*map(compile_, net))
        if way == "whole step": train = compile_(train)
        if way == "optimizer": update = compile_(lambda: optimizer.step())
        if way == "inner": net.forward = compile_(net.forward, fullgraph=True)
        for step in range(20):
            train(torch.randn(6, 4), torch.randint(2, (6,)))
        graphs = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
        print(way, graphs, net[0].weight.sum().item())
    whole_step = compile_(train)
    forward = lambda x: net(x.sqrt())  # No fault until here.
    whole_step(-torch.ones(6, 4), torch.randint(2, (6,)))
"""


def test_gpt_2_under_inductor_keeps_its_graphs_and_bits_and_its_nan_is_located(tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    expected = warm_plain(tmp_path, GPT_2, **cache)
    assert expected.status == 0, expected.stderr

    run = watch(tmp_path, GPT_2, **cache)

    assert (run.status, run.stdout) == (0, expected.stdout)
    assert (run.finding["rule"], run.finding["step"]) == ("nonfinite/parameter", 20)
    assert "transformer.h.0.mlp.c_fc.weight" in run.finding["title"]


def test_every_way_to_compile_keeps_its_graphs_and_a_compiled_step_is_replayed(tmp_path):
    run = watch(tmp_path, WAYS_TO_COMPILE)

    assert (run.status, run.finding["op"]) == (0, "sqrt")
    assert run.stdout == warm_plain(tmp_path, WAYS_TO_COMPILE).stdout
