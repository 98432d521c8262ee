"""A call that a loop repeats is taped by a short way, which must tape the same as the long one."""

import json

from support.harness import warm_watch, watch

# Each step, the lines of the loop are called in ways that change by a seeded schedule.
PROGRAM = """
    import json, random, weakref, zlib, torch, torch.nn.functional as F
    from torch import nn
    from firstfault.frameworks.torch.hooks import calls
    from firstfault.frameworks.torch.record import call_cache
    from firstfault.frameworks.torch.base.encoding import Weak

    call_cache.LONGEST_RUN = {longest_run}
    recorder, dice = calls._latest[0].current, random.Random(0)
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(4, 4), nn.Dropout(0.2), nn.GRUCell(4, 4)])
    cell, scale = nn.LSTMCell(4, 4), nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([*layers.parameters(), *cell.parameters(), scale], lr=0.01)
    outside, tapes, compact = torch.randn(2, 4), [], 0

    def told(value, names):
        if isinstance(value, weakref.ref):
            return names.setdefault(id(value), len(names))
        if isinstance(value, Weak | nn.Module):
            return type(value.ref() if isinstance(value, Weak) else value).__name__
        if isinstance(value, dict):
            return {{key: told(item, names) for key, item in value.items()}}
        return [told(v, names) for v in value] if isinstance(value, list | tuple) else repr(value)

    def sometimes():
        return dice.random() < 0.1

    for step in range(60):
        x, loss, act = torch.randn(2, 4), 0.0, nn.Tanh()
        for _ in range(6):
            with torch.autocast("cpu", enabled=sometimes()), torch.set_grad_enabled(not sometimes()):
                y = layers[0](outside if sometimes() else x).float()
            layers[1].training = not sometimes()
            for layer in layers:
                y = layer(y)
            x = F.relu(cell(act(y), hx=(x, x))[0] * scale, inplace=sometimes())
            x = torch.add(x, torch.rand(2, 4), alpha=dice.choice([1, 2]))
            loss = loss + F.mse_loss(torch.cat([x[:, :2], y[:, 2:]], 1), outside) + x.max(1)[0].sum()
        del act
        loss.backward()
        compact += sum(type(entry) is tuple for entry in recorder.tape.entries)
        names = {{}}
        tapes.append([recorder.step.model_calls, recorder.step.batch_shape, len(recorder.tape.pins)])
        for call in recorder.tape.calls:
            states = [zlib.crc32(state.numpy()) for _, state in call.random]
            values = told([call.args, call.kwargs, call.inputs, call.outputs, call.writes], names)
            how = [call.grad, call.training, repr(call.autocast), call.end_node - call.first_node]
            tapes.append([call.function.name, call.site.line, values, states, how])
        optimizer.step()
        optimizer.zero_grad()
    print(json.dumps([compact, tapes]))
"""


def test_short_way_tapes_what_the_long_way_does(tmp_path):
    runs = [warm_watch(tmp_path / str(n), PROGRAM.format(longest_run=n)) for n in (0, 256)]

    (none, expected), (compact, tapes) = (json.loads(run.stdout) for run in runs)
    assert none == 0 and compact > len(tapes) / 3
    assert tapes == expected
    assert runs[0].report["watched"] == runs[1].report["watched"]


def test_call_with_no_python_caller_goes_through(tmp_path):
    program = """
        import atexit, torch
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()
        atexit.register(print, weight)
        atexit.register(torch.optim.SGD([weight], lr=0.5).step)
    """

    run = watch(tmp_path, program)

    assert run.stdout == "tensor([0.5000], requires_grad=True)\n"
    assert run.report["outcome"]["complete"]
