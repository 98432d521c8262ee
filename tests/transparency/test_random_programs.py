"""Random models, optimizers and loops end as they do alone, and a planted fault is named."""

import tempfile
from pathlib import Path

from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.harness import FINGERPRINT, assert_ends_as_alone, assert_left_alone

IN_PLACE = "nn.ReLU(inplace=True)"
# Each takes and gives [batch, 8].
LAYERS = [
    "nn.Linear(8, 8)",
    "nn.GELU()",
    IN_PLACE,
    "nn.Dropout(0.3)",
    "nn.LayerNorm(8)",
    "nn.BatchNorm1d(8)",
    "nn.GRUCell(8, 8)",
    "nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))",
    "nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten())",
    "nn.Sequential(nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten())",
    "Apply(lambda h: h + 0.1 * torch.randn_like(h))",
    "Apply(lambda h: h * random.uniform(0.9, 1.1))",
]
OPTIMIZERS = [
    "SGD(trained, lr=0.02, momentum=0.9, nesterov=True)",
    "Adam(trained, lr=0.01, amsgrad=True)",
    "AdamW(trained, lr=0.01, fused=True)",
    "AdamW(trained, lr=0.01, foreach=True)",
    "RMSprop(trained, lr=0.003)",
    "Adagrad(trained, lr=0.02)",
]
CALLS = ["layer(h)", "layer(h).tanh()", "checkpoint(layer, h + 0, use_reentrant=False)"]
LOSSES = ["F.cross_entropy(out, y)", "(out - F.one_hot(y, 3)).square().mean()"]
UPDATES = [
    "loss().backward(); optimizer.step()",
    "loss().backward(); nn.utils.clip_grad_norm_(trained, 0.5); optimizer.step()",
    "(loss() / 2).backward(); (loss() / 2).backward(); optimizer.step()",
    "optimizer.step(lambda: loss().backward())",
    "scaler.scale(loss()).backward(); scaler.step(optimizer); scaler.update()",
]
# What `forward` does besides computing.
EFFECTS = [
    "log.write(f'{next(calls)}\\n')",
    "Path('opened').open('a').write(f'{next(calls)}')",
    "stored[next(calls)] = h.sum().item()",
    "print('call', next(calls))",
    "seen.append(random.random())",
]
OPTIONS = [[], ["--like-cuda"]]
# Harmless while `bad` is 0.
FAULTS = {
    "log": "h + (h * 0 + 1 - 2 * bad).log()",
    "div": "h * (1 - bad) / (h * 0 + 1 - bad)",
    "sqrt": "h + (h - h.detach() + 1 - bad).sqrt()",
    "acos": "h + (h - h.detach() + bad).acos()",
}

PROGRAM = """\
import itertools, random, numpy, torch, torch.nn.functional as F; from pathlib import Path
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed({seed}); random.seed({seed})
class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
    def forward(self, h):
        return self.function(h)
def planted(h):
    return {fault}
bad, calls, seen, log = torch.zeros(()), itertools.count(), [], open("log", "w", buffering=1)
stored = numpy.memmap("stored", "f4", "w+", shape=(64,))
def forward(h):
    {effect}
    for layer in layers:
        h = {call}
    return h
layers = [nn.Linear(8, 8), {layers}, nn.Linear(8, 3)]
model = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))
run = Apply(forward) if {as_module} else forward
if {as_module}: run.parts = model
trained = list(model.parameters())
optimizer, scaler = torch.optim.{optimizer}, torch.amp.GradScaler("cpu", init_scale=4.0)
def loss():
    x, y = torch.randn(6, 8), torch.randint(3, (6,))
    with torch.autocast("cpu", enabled={autocast}):
        out = run(x).float()
    return {loss}
for step in range(20):
    bad.fill_(step == {bad_step})
    optimizer.zero_grad()
    {update}
    if step % 7 == 6:
        model.eval()
        with torch.no_grad():
            print(loss().item())
        model.train()
print(next(calls), len(seen))
"""
FAULT_LINE = 12

designs = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 99),
        "layers": st.lists(st.sampled_from(LAYERS), min_size=1, max_size=5),
        "call": st.sampled_from(CALLS),
        "as_module": st.booleans(),
        "optimizer": st.sampled_from(OPTIMIZERS),
        "autocast": st.booleans(),
        "loss": st.sampled_from(LOSSES),
        "update": st.sampled_from(UPDATES),
        "effect": st.sampled_from(EFFECTS),
    }
)
few = settings(max_examples=10, phases=[Phase.generate])


def source(design, fault="h", bad_step=-1):
    layers = ", ".join(design["layers"])
    # PyTorch refuses to write over the result that a ReLU keeps for backward.
    layers = layers.replace(f"{IN_PLACE}, {IN_PLACE}", f"{IN_PLACE}, nn.Linear(8, 8)")
    if "checkpoint" in design["call"] or "tanh" in design["call"]:  # Both need results unchanged.
        layers = layers.replace("inplace=True", "").replace("random.uniform(0.9, 1.1)", "0.9")
    return PROGRAM.format(**{**design, "layers": layers}, fault=fault, bad_step=bad_step)


@few
@given(design=designs, threads=st.sampled_from([1, 2]), options=st.sampled_from(OPTIONS))
def test_random_program_keeps_its_bits(design, threads, options):
    with tempfile.TemporaryDirectory() as folder:
        (program := Path(folder, "random.py")).write_text(source(design))

        assert_left_alone(Path(folder), program, *options, threads=threads)


@few
@given(
    design=designs.filter(lambda design: "scaler" not in design["update"]),
    op=st.sampled_from(sorted(FAULTS)),
    place=st.integers(0, 5),
    step=st.integers(0, 19),
)
def test_planted_fault_is_named_and_changes_nothing(design, op, place, step):
    layers = [*design["layers"][:place], "planted", *design["layers"][place:]]
    program = source({**design, "layers": layers}, FAULTS[op], step) + FINGERPRINT
    for options in OPTIONS:
        with tempfile.TemporaryDirectory() as folder:
            found = assert_ends_as_alone(Path(folder), program, *options).finding

        assert (found["op"], found["step"], found["location"]["line"]) == (op, step, FAULT_LINE)
