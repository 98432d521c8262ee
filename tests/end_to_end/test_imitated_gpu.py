"""What only a GPU does, imitated by `support/imitation.py`: graphs, streams, a second device."""

import csv
import json
import textwrap

import numpy as np
import pytest
from support.harness import ROOT, warm_plain, warm_watch

IMITATE = f"""
import sys, torch, torch.nn.functional as F
from torch import nn
sys.path.append({str(ROOT / "tests/support")!r})
import imitation as gpu
torch.manual_seed(0)
"""
STOP = ("--on-fault", "stop")
WEIGHTS = "print([p.double().sum().item().hex() for p in model.parameters()], gpu.complaints)\n"


def program(*parts):
    return IMITATE + "".join(map(textwrap.dedent, parts))


def on_gpu(folder, source, *options):
    run = warm_watch(folder / "watched", source, "--like-cuda", *options)
    assert run.report["environment"]["internal_error"] is None
    return run


def assert_as_alone(folder, source, *options):
    expected = warm_plain(folder / "plain", source)
    assert expected.status == 0, expected.stderr

    run = on_gpu(folder, source, *options)

    assert (run.status, run.stdout, run.alarms) == (0, expected.stdout, []), run.stderr
    return run


LANGUAGE_MODEL = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.mix, self.head = nn.Embedding(16, 8), nn.Linear(8, 8), nn.Linear(8, 16)
            self.register_buffer("gain", torch.ones(8))

        def forward(self, tokens, floor=1.0):
            x = self.words(tokens) * self.gain
            x = self.mix(F.scaled_dot_product_attention(x, x, x, is_causal=True))
            x = F.dropout(x, 0.2)
            return self.head(x * (x.square().sum(-1, keepdim=True) * floor + floor).sqrt())

    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(floor=1.0):
        tokens = torch.randint(4, (4, 9)).cumsum(1) % 16
        loss = F.cross_entropy(model(tokens[:, :-1], floor).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
"""


def test_replay_draws_the_dropout_of_a_second_device_and_reseeds_nothing(tmp_path):
    loop = """
        for step in range(6): train()
        with torch.no_grad():
            model(torch.ones(4, 8, dtype=torch.long), floor=-1.0)  # Replayed, and harms no weight.
        for step in range(3): train()
        print([generator.reseeds for generator in gpu.generators])
    """

    run = assert_as_alone(tmp_path, program(LANGUAGE_MODEL, loop, WEIGHTS))

    [note] = run.report["findings"]
    assert (note["op"], note["reproduced"]) == ("sqrt", True)
    assert run.report["watched"]["gaps"] == []  # The experiment's control run gave the same loss.


def test_recurrent_dropout_is_replayed_without_cudnn(tmp_path):
    source = """
        class Model(nn.LSTM):
            def forward(self, x, floor):
                return (super().forward(x)[0].abs() * floor).sqrt()

        model = Model(4, 4, 2, dropout=0.5)
        for step in range(3):
            print(model(torch.ones(3, 2, 4), -1.0 if step == 2 else 1.0).sum().item())
        print(gpu.counts["cudnn"], torch.backends.cudnn.enabled)
    """

    run = on_gpu(tmp_path, program(source))

    assert (run.finding["op"], run.stdout.splitlines()[-1]) == ("sqrt", "3 True")


def test_checkpoint_has_every_devices_generator(tmp_path):
    source = """
        from firstfault.frameworks.torch.checkpoint.state import FRAMEWORK
        draw = lambda: [torch.rand(3, generator=each).tolist() for each in gpu.generators]
        state, first = FRAMEWORK.random_state(), draw()
        FRAMEWORK.set_random_state(state)
        print(draw() == first)
        gpu.set_device(1)  # Resumed on another, from a checkpoint that has only the current one's.
        FRAMEWORK.set_random_state({key: state[key] for key in ("torch_rng", "cuda_rng")})
        print(draw()[1] == first[0])
    """

    assert on_gpu(tmp_path, program(source)).stdout == "True\nTrue\n"


@pytest.mark.parametrize("warm_up", [3, 24])  # In an audit, and with calls in the cache.
def test_capture_of_a_whole_step_reads_nothing(tmp_path, warm_up):
    loop = f"""
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        for step in range({warm_up} + 1):
            with gpu.capture() if step == {warm_up} else torch.enable_grad():
                train()
                schedule.step()
    """

    assert_as_alone(tmp_path, program(LANGUAGE_MODEL, loop, WEIGHTS))


@pytest.mark.parametrize("options", [(), STOP])
def test_numbers_from_a_side_stream_are_waited_for(tmp_path, options):
    loop = """
        data, side = torch.randn(99, 8), gpu.Stream()
        side.wait_stream(gpu.default_stream)
        for step in range(14):
            with side:  # Fetches the next batch, for which nothing waits yet.
                following = data[torch.randint(99, (4,))]
            train()
    """

    run = assert_as_alone(tmp_path, program(LANGUAGE_MODEL, loop, WEIGHTS), *options)

    assert run.stdout.endswith(" []\n")


def test_program_that_forbids_waits_is_watched_and_keeps_its_rule(tmp_path):
    loop = """
        gpu.set_sync_debug_mode(2)
        for step in range(20): train(floor=0.0 if step == 19 else 1.0)
        for wait in (lambda: torch.ones(1).item(), lambda: torch.ones(1)[torch.ones(1) > 0]):
            try:
                wait()
            except RuntimeError as error:
                print(error)
    """

    run = on_gpu(tmp_path, program(LANGUAGE_MODEL, loop))

    assert run.stdout == "called a synchronizing CUDA operation\n" * 2
    assert (run.finding["op"], run.finding["step"]) == ("sqrt", 19)


def test_fork_neither_asks_the_device_nor_frees_what_it_has_used(tmp_path):
    loop = """
        import os, weakref
        for step in range(14): train()
        batch = torch.tensor([[1] * 8])
        weakref.finalize(batch, lambda me=os.getpid(): os.getpid() != me and print("freed a batch"))
        model(batch)
        del batch
        if not (child := os.fork()):
            print(nn.Dropout()(torch.ones(3)).shape, flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """

    assert_as_alone(tmp_path, program(LANGUAGE_MODEL, loop), *STOP)


def test_results_are_read_before_a_graphs_next_run_overwrites_them(tmp_path):
    source = """
        import numpy as np

        class Graphed(torch.autograd.Function):
            last = np.zeros((), "float32")

            @staticmethod
            def forward(ctx, loss):
                Graphed.last[...] = np.nan
                result = loss.clone()
                with torch._C.DisableTorchFunction():
                    Graphed.last = result.detach().numpy()
                return result

            backward = staticmethod(lambda ctx, gradient: gradient)

        class Model(nn.Linear):
            def forward(self, x):
                return Graphed.apply(super().forward(x).square().mean() * 0 + 2)

        model = Model(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            with torch.no_grad():
                model(torch.ones(2, 4))
            for part in range(2):
                model(torch.ones(2, 4)).backward()
            optimizer.step()
            optimizer.zero_grad()
    """

    run = on_gpu(tmp_path, program(source))

    assert run.report["findings"] == []
    with open(run.folder / "out/metrics.csv") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == [4.0] * 3


def test_nothing_of_ours_stays_in_a_graphs_pool(tmp_path):
    source = """
        import contextlib
        from torch._inductor import cudagraph_trees

        torch.cuda.synchronize = torch._C._cuda_releasePool = lambda *_: None
        torch._C._cuda_beginAllocateCurrentThreadToPool = lambda *_: setattr(gpu, "pool", made)
        torch._C._cuda_endAllocateToPool = lambda *_: setattr(gpu, "pool", None)
        torch.cuda.stream, torch.cuda.current_stream = contextlib.nullcontext, gpu.Stream

        class Compiled(nn.Module):
            def forward(self, table, index):
                with cudagraph_trees._use_cuda_memory_pool_manager("cpu", (0, 1), gpu.Stream()):
                    return table.index_select(0, index)

        made = []
        result = Compiled()(torch.ones(4, 2), torch.tensor([1, 2]))
        print(sum(storage() is not None for storage in made))
    """

    assert on_gpu(tmp_path, program(source)).stdout == "1\n"


@pytest.mark.parametrize("bad", ["spread", "error"])  # For the outer optimizer, or the inner.
def test_optimizer_steps_in_a_hook_on_autograds_thread(tmp_path, bad):
    source = f"""
        import threading
        gpu.run_backward_on_another_thread()
        model, threads = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), []
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
        inner = torch.optim.SGD([model[1].bias], lr=0.1)

        def step_at_once(parameter):
            threads.append(threading.get_ident())
            inner.step()
            inner.zero_grad()

        model[1].bias.register_post_accumulate_grad_hook(step_at_once)
        for step in range(4):
            hidden = model[0](torch.randn(8, 4))
            spread, error = hidden.square(), model[1](hidden.detach()).square()
            {bad} = ({bad} * (step < 3)).sqrt()
            (error.mean() + spread.mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        print(model[1].bias.item(), threads[0] == threading.get_ident())
    """

    run = on_gpu(tmp_path, program(source))

    assert run.stdout == warm_plain(tmp_path / "plain", program(source)).stdout
    assert run.stdout.endswith(" False\n")
    assert (run.finding["op"], run.finding["reproduced"]) == ("sqrt", True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_fault_in_a_checkpoint_gets_its_line_on_autograds_thread(tmp_path, reentrant):
    source = f"""
        from torch.utils.checkpoint import checkpoint
        gpu.run_backward_on_another_thread()

        class Block(nn.Linear):
            def forward(self, x, floor):
                x = super().forward(x).exp()
                return (x * floor).sqrt()  # here

        model = nn.ModuleList([nn.Linear(4, 4), Block(4, 4)])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            x = model[0](torch.randn(8, 4)).tanh()
            checkpoint(model[1], x, float(step < 3), use_reentrant={reentrant}).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    source = program(source)

    finding = on_gpu(tmp_path, source).finding

    assert (finding["op"], finding["step"], finding["module"]) == ("sqrt", 3, "model.1")
    assert source.splitlines()[finding["location"]["line"] - 1].endswith("# here")


def test_replicas_of_data_parallel_cost_no_wait(tmp_path):
    source = """
        import threading
        model = nn.BatchNorm1d(4)

        def on_replica():
            torch._C._dispatch_tls_set_dispatch_key_included(gpu.KEY, True)
            replica(torch.ones(2, 4))

        for step in range(3):
            replica = model._replicate_for_data_parallel()
            replica.weight, replica.bias = None, None
            (thread := threading.Thread(target=on_replica)).start()
            thread.join()
        print(gpu.take_counts()[1])
    """

    assert on_gpu(tmp_path, program(source)).stdout == "0\n"


def test_tensor_whose_storage_was_freed_is_not_read(tmp_path):
    """As FSDP1 and ZeRO free a gathered weight. A kernel on it would end the process."""
    source = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        whole = nn.Parameter(torch.ones(64, 64))
        whole.grad = torch.ones(64, 64)
        other = torch.optim.SGD([whole], lr=0.1)
        for tensor in (whole, whole.grad):
            tensor.untyped_storage().resize_(0)
        for step in range(3):
            optimizer.zero_grad()
            (model(torch.ones(2, 4)).square() * (step < 2)).sqrt().mean().backward()
            optimizer.step()
    """

    run = on_gpu(tmp_path, program(source))

    assert (run.status, run.finding["op"], run.report["outcome"]["complete"]) == (0, "sqrt", True)


# Each kind of step at two depths, in one process. A step's figures are (launches, waits).
COSTS = """
    import json
    clips = {
        "norm": lambda weights: nn.utils.clip_grad_norm_(weights, 1.0, foreach=True),
        "value": lambda weights: nn.utils.clip_grad_value_(weights, 1.0, foreach=True),
    }

    def costs(depth, dtype, fused, clip, steps):
        layers = [layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
        model = nn.Sequential(nn.Embedding(9, 4), *layers).to(dtype)
        model[2].float()  # As mixed precision leaves such layers.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=fused, foreach=not fused)
        for step in range(steps):
            gpu.take_counts()
            ids = torch.arange(8)
            F.cross_entropy(model(ids).float(), ids % 4).backward()
            clips[clip](list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
            yield gpu.take_counts()

    kinds = [(torch.float32, False, "norm"), (torch.float32, True, "value")]
    kinds += [(torch.bfloat16, False, "value"), (torch.bfloat16, True, "norm")]
    print(json.dumps([[list(costs(n, *kind, 18)) for n in (2, 5)] for kind in kinds]))
"""


# The updates between the steady ones get fingerprints, which take kernels and no wait.
STEADY, UNAUDITED, AUDITED = slice(9, 16, 2), slice(9, 16), slice(1, 18)


@pytest.fixture(scope="module")
def costs_alone(tmp_path_factory):
    return json.loads(warm_plain(tmp_path_factory.mktemp("costs"), program(COSTS)).stdout)


@pytest.mark.parametrize(
    ("choice", "launches", "fused_waits"), [("continue", 30, 1), ("stop", 55, 0)]
)
def test_step_costs_the_same_whatever_the_number_of_tensors(
    tmp_path, costs_alone, choice, launches, fused_waits
):
    costs = json.loads(on_gpu(tmp_path, program(COSTS), "--on-fault", choice).stdout)

    added = np.subtract(costs, costs_alone)  # By kind, depth, step and figure.
    shallow, deep = added[:, 0], added[:, 1]
    assert shallow[:, STEADY].tolist() == deep[:, STEADY].tolist()
    assert 0 < deep[:, STEADY, 0].min() <= deep[:, STEADY, 0].max() <= launches
    assert [set(kind) for kind in deep[:, UNAUDITED, 1].tolist()] == [{1}, {fused_waits}] * 2
    assert shallow[:, AUDITED, 1].tolist() == deep[:, AUDITED, 1].tolist()
    assert deep[:, AUDITED, 1].max() <= 12


def test_overflow_under_a_scaler_costs_one_more_wait(tmp_path):
    source = """
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(13):
            gpu.take_counts()
            loss = model(torch.randn(8, 4)).square().mean()
            scaler.scale(loss * (1e36 if step == 12 else 1)).backward()
            scaler.step(optimizer)
            waits = gpu.take_counts()[1]
            scaler.update()
            optimizer.zero_grad()
        print(waits, scaler.get_scale())
    """

    assert on_gpu(tmp_path, program(source)).stdout == "2 32768.0\n"


def test_float16_weights_are_copied_for_the_first_updates_only(tmp_path):
    source = """
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))).half()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)  # It adds `eps` in float32.
        for step in range(13):
            gpu.take_counts()
            model(torch.randn(8, 4).half()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(gpu.take_counts()[1])
    """

    assert on_gpu(tmp_path, program(source)).stdout == "1\n"


def test_generate_waits_no_more_than_alone(tmp_path):
    source = """
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16}
        config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
        model, prompts = LlamaForCausalLM(config).eval(), torch.randint(3, 64, (2, 5))
        model.register_forward_hook(lambda *_: counts.append(gpu.take_counts()))
        for choice in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
            counts = []
            model.generate(prompts, max_new_tokens=16, min_new_tokens=16, pad_token_id=0, **choice)
            print([waits for launches, waits in counts[10:]])
    """

    assert_as_alone(tmp_path, program(source))
