"""Models of unusual kinds are watched to the end, unchanged, and a NaN in one is located."""

import pytest
from support.harness import assert_ends_as_alone

TRAINS = """\
import sys, torch
from torch import nn
torch.manual_seed(0)
{model}
optimizer = torch.optim.SGD(model.parameters() if callable(model.parameters) else weights, 0.01)
def train(depth):
    if depth:
        return train(depth - 1)
    for step in range(8):
        x = torch.rand(5, 4) * (step != 5)
        optimizer.zero_grad()
        loss = {call}.square().mean()
        loss.backward()
        optimizer.step()
        print(loss.item(), sys.getrecursionlimit())
train({depth})
"""
SHADOWS = """
class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.modules, self.children, self.buffers = [self.first, self.norm], ["left"], []
        self.parameters, self.named_modules, self.train = {"width": 4}, None, True
    def forward(self, x):
        return self.norm(self.first(x / x.norm()))
model = Odd()
weights = [*model.first.parameters(), *model.norm.parameters()]
"""
RECURSES = """
class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4, 1)
    def forward(self, x, levels):
        return self(x, levels - 1) if levels else self.last(x / x.norm())
model = Deep()
try:
    model(torch.ones(4), 400)
except RecursionError:
    print("too deep")
"""
SCRIPTED = (
    "model = torch.jit.script(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))"
)
JAGGED = (
    "model(torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged) / x.norm()).values()"
)
KINDS = {
    "TorchScript": (SCRIPTED, "model(x / x.norm())", 0),
    "jagged": ("model = nn.Linear(4, 4)", JAGGED, 0),
    "shadowed names": (SHADOWS, "model(x)", 0),
    "nested calls": (RECURSES, "model(x, 220)", 0),
    "deep stack": ("model = nn.Linear(4, 4)", "model(x / x.norm())", 930),
}


@pytest.mark.parametrize("kind", KINDS)
def test_nan_is_located(tmp_path, kind):
    model, call, depth = KINDS[kind]

    run = assert_ends_as_alone(tmp_path, TRAINS.format(model=model, call=call, depth=depth))

    assert (run.finding["rule"], run.finding["op"], run.finding["step"]) == (
        "nonfinite/forward",
        "div",
        5,
    )
    assert "failed" not in " ".join(run.report["watched"]["gaps"])
    assert list(run.folder.glob("out/last-clean/*.safetensors"))


def test_compiled_function_that_builds_its_own_training_gets_no_more_frames(tmp_path):
    source = """
        import torch
        from torch._dynamo.utils import counters

        @torch.compile(backend="eager")
        def fit():
            torch.manual_seed(0)
            layer = torch.nn.Linear(3, 1)
            optimizer = torch.optim.Adam(layer.parameters())
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            for x in torch.utils.data.DataLoader(torch.ones(4, 3), 2):
                optimizer.zero_grad()
                layer(x).sum().backward()
                optimizer.step()
                schedule.step()
            return layer.weight.sum()

        print(fit().item(), dict(counters["frames"]))
    """

    assert assert_ends_as_alone(tmp_path, source).alarms == []
