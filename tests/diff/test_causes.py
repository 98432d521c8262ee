"""One change to a program at a time. The expected answers are model-labelled."""

from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import swapped, text_of
from support.pairs import PROGRAM, diff, lines_shown, marked


class Change(NamedTuple):
    rule: str
    step: int
    words: str
    after: dict
    before: dict = {}  # noqa: RUF012


ADAM = "optimizer = torch.optim.{}(model.parameters(), {})  # <<"
NOISE = "row = row + np.float32(0.1) * np.random.randn(8).astype(np.float32)"
BY_HAND = {
    "optimizer": "pass",
    "scheduler": "pass",
    "schedule": "pass",
    "zero": "model.zero_grad()",
}
HAND_UPDATE = """
with torch.no_grad():
    for p in model.parameters():
        p -= {} * p.grad  # <<
"""
CLOSURE = """
def closure():
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y{})  # <<
    loss.backward()
    return loss
loss = optimizer.step(closure)
"""
IN_CLOSURE = {"zero": "pass", "backward": "pass", "clip": "pass", "loss": "pass"}
HALVING = """
class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * {}  # <<
WIDTH = 16
"""
ENCODE = """
WIDTH = 16
def encode(number):
    capped = min(number, 100 + {})  # <<
    return capped / 100
"""
ENCODED = {
    "batch": "x = x * torch.tensor(scales[-8:])",
    "prepare": "scales = [encode(n) for n in range(110)]",
}
THAWED = {"optimizer": "optimizer = torch.optim.AdamW(model.head.parameters())", "schedule": "pass"}
TEACHER = {
    "prepare": "teacher = Net().eval().requires_grad_(False)",
    "loss": "loss = F.cross_entropy(model(x) + teacher(x), y)",
    "after": "if step % EVERY == 0:\n    teacher.load_state_dict(model.state_dict())",
}

CHANGES = {
    "default decay": Change("setting", 0, "`weight_decay` 0.01, its default; before it was 0", {"optimizer": ADAM.format("AdamW", "lr=1e-2")}),
    "betas": Change("setting", 0, "`betas`", {"optimizer": ADAM.format("AdamW", "lr=1e-2, betas=(0.9, 0.999), weight_decay=0.0")}, {"optimizer": ADAM.format("AdamW", "lr=1e-2, betas=(0.9, 0.999), weight_decay=0.0").replace("0.999", "0.5")}),
    "momentum": Change("setting", 1, "`momentum` 0.8", {"optimizer": ADAM.format("SGD", "lr=0.1, momentum=0.8")}, {"optimizer": ADAM.format("SGD", "lr=0.1, momentum=0.9")}),
    "optimizer": Change("setting", 0, "is `Adam`; before it was `AdamW`", {"optimizer": ADAM.format("Adam", "lr=1e-2, weight_decay=0.1")}, {"optimizer": ADAM.format("AdamW", "lr=1e-2, weight_decay=0.1")}),
    "rate": Change("setting", 0, "`lr` 0.02", {"optimizer": ADAM.format("AdamW", "lr=2e-2, weight_decay=0.0")}),
    "gamma": Change("setting", 12, "`gamma` of `StepLR`", {"scheduler": "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.1)  # <<"}),
    "schedule per batch": Change("setting", 2, "stepped 2 times", {"after": "scheduler.step()  # <<", "schedule": "pass"}),
    "rate by hand": Change("setting", 7, "`lr`", {"batch": "if step == 7:\n    for group in optimizer.param_groups:\n        group['lr'] = 0.003  # <<"}),
    "dropout": Change("setting", 0, "`p` 0.3; before it was 0.1", {"dropout": "self.drop = nn.Dropout(0.3)  # <<"}),
    "eps": Change("setting", 0, "`eps` 1e-06", {"norm": "self.norm = nn.LayerNorm(WIDTH, eps=1e-6)  # <<"}),
    "smoothing": Change("setting", 0, "`label_smoothing` 0.1", {"loss": "loss = F.cross_entropy(model(x), y, label_smoothing=0.1)  # <<"}),
    "approximation": Change("setting", 0, "`approximate` `tanh`", {"block": "h = h + F.gelu(self.inner(h), approximate='tanh')  # <<"}),
    "left in eval": Change("setting", 6, "evaluation mode", {"train": "pass", "end": "model.eval()  # <<"}),
    "sum over padded labels": Change("setting", 0, "`reduction` `sum`; before it was `mean`", {"loss": "kept = F.pad(y[:-1], (0, 1), value=-100)\nloss = F.cross_entropy(model(x), kept, reduction='sum') / 4  # <<"}, {"loss": "loss = F.cross_entropy(model(x)[:-1], y[:-1])"}),
    "clip limit": Change("setting", 0, "`max_norm` 0.01", {"clip": "nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # <<"}),
    "autocast": Change("rounding", 0, "bfloat16", {"loss": "with torch.autocast('cpu', torch.bfloat16):  # <<\n    loss = F.cross_entropy(model(x), y)"}),
    "width": Change("random", 0, "shape [24, 8]", {"width": "WIDTH = 24  # <<"}),
    "activation": Change("operation", 0, "`relu` takes the place of `gelu`", {"block": "h = h + F.relu(self.inner(h))  # <<"}),
    "no residual": Change("operation", 0, "`add` is missing", {"block": "h = F.gelu(self.inner(h))  # <<"}),
    "softmax twice": Change("operation", 0, "`softmax` is an extra step", {"out": "return self.head(self.drop(h)).softmax(-1)  # <<"}),
    "scaled loss": Change("operation", 4, "extra step", {"backward": "(loss / 4 if step >= 4 else loss).backward()  # <<"}),
    "other operand": Change("operation", 0, "other operands", {"stem": "z = self.first(x)\nh = self.norm(z)", "block": "h = z + F.gelu(self.inner(h))  # <<"}),
    "initialisation": Change("operation", 0, "zeros_", {"prepare": "nn.init.zeros_(model.head.bias)  # <<"}),
    "late clip": Change("operation", 0, "too late", {"clip": "pass", "after": "nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # <<"}, {"clip": "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"}),
    "decay by hand": Change("operation", 0, "`mul_`", {"clip": "model.head.weight.data.mul_(0.9999)  # <<"}),
    "no clip": Change("operation", 0, "`clip_grad_norm_` is missing", {"clip": "pass", "update": "optimizer.step()  # <<"}, {"clip": "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"}),
    "no zero_grad": Change("gradient", 1, "not cleared", {"zero": "pass", "backward": "loss.backward()  # <<"}),
    "detach": Change("gradient", 0, "`detach` stops the gradient", {"block": "h = h.detach() + F.gelu(self.inner(h))  # <<"}),
    "detached stem": Change("gradient", 0, "no longer trained", {"stem": "h = self.norm(self.first(x).detach())  # <<"}),
    "no detach": Change("gradient", 0, "Now it flows back", {"block": "h = h + F.gelu(self.inner(h))  # <<"}, {"block": "h = h.detach() + F.gelu(self.inner(h))"}),
    "custom backward": Change("gradient", 0, "another gradient", {"width": HALVING.format(0.25), "stem": "h = self.norm(Halve.apply(self.first(x)))"}, {"width": HALVING.format(0.5), "stem": "h = self.norm(Halve.apply(self.first(x)))"}),
    "frozen later": Change("update", 6, "frozen", {"begin": "if epoch == 1:\n    model.first.weight.requires_grad = False  # <<"}),
    "left out": Change("update", 0, "not among the optimizer's", {"optimizer": "optimizer = torch.optim.AdamW(model.head.parameters(), lr=1e-2, weight_decay=0.0)  # <<"}),
    "accumulation": Change("update", 0, "2 backward passes", {"zero": "pass", "update": "if step % 2:  # <<\n    optimizer.step()\n    optimizer.zero_grad()"}),
    "a new optimizer": Change("update", 6, "momentum is reset", {"begin": "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.0)  # <<", "schedule": "pass"}, {"schedule": "pass"}),
    "thawed and left out": Change("update", 6, "not among the optimizer's", {**THAWED, "begin": "model.first.requires_grad_(epoch > 0)  # <<"}, {**THAWED, "begin": "model.first.requires_grad_(epoch > 0)\nif epoch == 1:\n    optimizer.add_param_group({'params': model.first.parameters()})"}),
    "another loss's gradients": Change("gradient", 1, "not cleared", {"zero": "pass", "backward": "loss.backward()  # <<", "after": "optimizer.zero_grad()\nmodel(x).mean().backward()"}, {"after": "model(x).mean().backward()"}),
    "beside a keyword": Change("data", 0, "ddof=1", {"scale": "mean = raw.mean(axis=0)\nspread = raw.std(axis=0, ddof=1)  # <<\nself.rows = ((raw - mean) / spread).astype(np.float32)"}, {"scale": "self.rows = ((raw - raw.mean(0)) / raw.std(0)).astype(np.float32)"}),
    "seed": Change("seed", 0, "another seed", {"seed": "torch.manual_seed(1)  # <<"}),
    "numpy seed": Change("seed", 0, "NumPy's global generator gets another seed", {"numpy_seed": "np.random.seed(1)  # <<"}),
    "late seed": Change("unseeded", 0, "not seeded before", {"seed": "pass", "prepare": "torch.manual_seed(0)  # <<"}),
    "seeded again": Change("seed", 6, "again", {"end": "torch.manual_seed(0)  # <<"}),
    "extra draw": Change("random", 4, "extra random draw: `randn`", {"after": "if step == 4:\n    preview = torch.randn(2, 8)  # <<"}),
    "extra layer": Change("random", 0, "extra random draw", {"norm": "self.unused = nn.Linear(4, 4)  # <<\nself.norm = nn.LayerNorm(WIDTH)"}),
    "missing draw": Change("random", 6, "draw is missing", {"end": "pass  # <<"}, {"end": "torch.rand(3)"}),
    "numpy draw": Change("random", 6, "extra random draw: `np.random.choice`", {"augment": NOISE, "end": "shown = np.random.choice(48, 3)  # <<"}, {"augment": NOISE}),
    "python draw": Change("random", 6, "Python's `random`", {"augment": "row = row * np.float32(random.uniform(0.9, 1.1))", "end": "shown = random.sample(range(48), 3)  # <<"}, {"augment": "row = row * np.float32(random.uniform(0.9, 1.1))"}),
    "no shuffle": Change("data", 0, "`sampler` `SequentialSampler`", {"loader": "loader = DataLoader(data, batch_size=8)  # <<"}),
    "batch size": Change("data", 0, "`batch_size` 12", {"loader": "loader = DataLoader(data, batch_size=12, shuffle=True)  # <<"}),
    "factor": Change("data", 0, "constant factor of 0.9961", {"scale": "self.rows = (raw / 256.0).astype(np.float32)  # <<"}),
    "factor in workers": Change("data", 0, "constant factor of 2", {"augment": "row = row * 2  # <<", "loader": "loader = DataLoader(data, 8, True, num_workers=1)"}, {"loader": "loader = DataLoader(data, 8, True, num_workers=1)"}),
    "late augmentation": Change("data", 6, "another order within", {"augment": "if self.noisy:\n    row = row[::-1].copy()  # <<", "end": "data.noisy = True"}),
    "a late sample": Change("data", 0, "other values", {"width": ENCODE.format("4"), **ENCODED}, {"width": ENCODE.format("5"), **ENCODED}),
    "a rarer copy": Change("operation", 4, "other operands", {"width": "WIDTH = 16\nEVERY = 6  # <<", **TEACHER}, {"width": "WIDTH = 16\nEVERY = 4", **TEACHER}),
    "labels": Change("data", 0, "factor of -1 and shifted by 2", {"sample": "return torch.from_numpy(row), 2 - self.labels[index]  # <<"}),
    "tensor factor": Change("operation", 9, "constant factor of 1.5", {"batch": "if step >= 9:\n    x = x * 1.5  # <<"}),
    "by hand": Change("setting", 0, "0.2; before it was 0.1", {**BY_HAND, "update": HAND_UPDATE.format(0.2)}, {**BY_HAND, "update": HAND_UPDATE.format(0.1)}),
    "closure": Change("setting", 0, "`reduction` `sum`", {**IN_CLOSURE, "update": CLOSURE.format(", reduction='sum'")}, {**IN_CLOSURE, "update": CLOSURE.format("")}),
}  # fmt: skip

UNSEEDED = {
    "torch": ("unseeded", 0, "PyTorch's global", {"seed": "pass", "first": "self.first = nn.Linear(8, WIDTH)  # <<"}),
    "numpy": ("unseeded", 0, "NumPy's global", {"numpy_seed": "pass", "data": "np.random.rand()  # <<\ndata = Readings(48)"}),
    "python": ("unseeded", 0, "Python's `random`", {"python_seed": "pass", "augment": "row = row * np.float32(random.random())  # <<"}),
    "generator": ("unseeded", 6, "`np.random.default_rng`", {"width": "WIDTH = 16\nrng = np.random.default_rng()  # <<", "augment": "if self.noisy:\n    row = np.roll(row, rng.integers(4))", "end": "data.noisy = True"}),
    "in a worker": ("unseeded", 0, "`random.Random`", {"augment": "row = row * np.float32(random.Random().random())  # <<", "loader": "loader = DataLoader(data, 8, True, num_workers=1)"}),
    "an argument": ("unseeded", 9, "Python's `random`", {"python_seed": "pass", "batch": "if step >= 9:\n    share = random.random()  # <<\n    x = x * share"}),
    "clock": ("seed", 0, "another seed", {"seed": "import time\ntorch.manual_seed(time.time_ns())  # <<"}),
}  # fmt: skip

HARMLESS = {
    "nothing": {},
    "logging": {"after": "print(loss.item(), x.mean(), model.head.weight.norm())"},
    "own generator": {"end": "torch.randn(3, generator=torch.Generator())"},
    "unused draws": {"end": "random.random(), np.random.default_rng().random()"},
    "groups": {"optimizer": "optimizer = torch.optim.AdamW([{'params': [p]} for p in [*model.parameters()][::-1]], lr=1e-2, weight_decay=0.0)"},
    "idle clipping": {"clip": "pass"},
    "a probe": {"prepare": "probe = torch.zeros(3, requires_grad=True)\nother = torch.optim.SGD([probe], 0.1)", "batch": "probe.sum().backward()\nother.step()"},
}  # fmt: skip


def check(report, program, rule, step, words):
    finding = report["findings"][0]
    assert (finding["rule"], finding["step"]) == (f"difference/{rule}", step), text_of(finding)
    assert words in text_of(finding)
    assert marked(program) & set(lines_shown(finding)), finding
    assert (finding["severity"], report["outcome"]["status"]) == ("warning", 1)
    return finding


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_with_its_update_and_line(tmp_path, name):
    rule, step, words, after, before = CHANGES[name]
    program = swapped(PROGRAM, **after)

    report = diff(tmp_path, swapped(PROGRAM, **before), program)

    cause = check(report, program, rule, step, words)["cause"]
    assert ("does not repeat itself" in cause) == (rule == "unseeded")


@pytest.mark.parametrize("name", UNSEEDED)
def test_a_program_that_does_not_repeat_itself_gets_the_source(tmp_path, name):
    *expected, lines = UNSEEDED[name]
    program = swapped(PROGRAM, **lines)

    report = diff(tmp_path, program, program)

    assert "not reproducible" in check(report, program, *expected)["cause"]


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_edit_leaves_the_same_bits(tmp_path, name):
    report = diff(tmp_path, PROGRAM, swapped(PROGRAM, **HARMLESS[name]))

    assert (report["findings"], report["outcome"]["status"]) == ([], 0)
    assert report["environment"]["verdict"].startswith("the same bits for 18 updates")


REORDERED = {"stem": "h = self.norm(self.first(x / 3 * 3))"}


def test_rounding_is_called_that(tmp_path):
    report = diff(tmp_path, PROGRAM, swapped(PROGRAM, **REORDERED))

    (finding,) = report["findings"]
    assert (finding["rule"], finding["step"]) == ("difference/rounding", 0)
    assert "Up to update 17" in finding["cause"]


@pytest.mark.parametrize(("name", "words"), [("gamma", "`gamma`"), ("tensor factor", "`mul`")])
def test_a_real_difference_is_found_behind_rounding(tmp_path, name, words):
    rule, step, _, after, _ = CHANGES[name]
    program = swapped(PROGRAM, **after, **REORDERED)

    report = diff(tmp_path, PROGRAM, program)

    check(report, program, rule, step, words)
    assert [(f["rule"], f["severity"]) for f in report["findings"][1:]] == [
        ("difference/rounding", "note")
    ]


# Each is a slot, a line that acts from update {at} on, and what the finding must say.
MUTATIONS = [
    ("batch", "x = x * (1.25 if step >= {at} else 1)", "mul"),
    ("batch", "x = x.flip(1) if step >= {at} else x", "flip"),
    ("batch", "y = (y + 1) % 3 if step >= {at} else y", "add"),
    ("batch", "torch.rand(5) if step == {at} else None", "extra random draw"),
    ("batch", "torch.manual_seed(9) if step == {at} else None", "seeds"),
    ("batch", "model.drop.p = 0.4 if step >= {at} else 0.1", "`p` 0.4"),
    ("batch", "model.train(step < {at})", "evaluation mode"),
    ("batch", "model.inner.bias.requires_grad_(step < {at})", "inner.bias"),
    ("batch", "optimizer.param_groups[0]['eps'] = 1e-3 if step >= {at} else 1e-8", "`eps`"),
    ("clip", "model.head.weight.grad.clamp_(max=0 if step >= {at} else 1e9)", "clamp_"),
]
VARIANTS = {
    "norm": ["self.norm = nn.LayerNorm(WIDTH)", "self.norm = nn.BatchNorm1d(WIDTH)", "self.norm = nn.Tanh()"],
    "block": ["h = h + F.gelu(self.inner(h))", "h = self.inner(h).relu()", "h = h * self.inner(h).sigmoid()"],
    "width": ["WIDTH = 16", "WIDTH = 7"],
    "optimizer": [
        "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)",
        "optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.5)",
    ],
    "loss": ["loss = F.cross_entropy(model(x), y)", "loss = F.mse_loss(model(x), F.one_hot(y, 3).float())"],
}  # fmt: skip


@settings(max_examples=8)
@given(
    lines=st.fixed_dictionaries({slot: st.sampled_from(own) for slot, own in VARIANTS.items()}),
    mutation=st.sampled_from(MUTATIONS),
    at=st.integers(0, 17),
)
def test_a_random_change_at_a_random_update_is_named(tmp_path_factory, lines, mutation, at):
    slot, line, words = mutation
    before = swapped(PROGRAM, **lines)
    after = swapped(before, **{slot: f"{line.format(at=at)}  # <<"})

    finding = diff(tmp_path_factory.mktemp("pair"), before, after)["findings"][0]

    assert finding["step"] == at
    assert words in text_of(finding)
    assert marked(after) & set(lines_shown(finding))
