"""An optimizer of the program's own would write the bad gradient."""

import torch
from torch import nn

torch.manual_seed(0)


class Descent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad


model = nn.Linear(4, 1, bias=False)
optimizer = Descent(model.parameters())
try:
    for step in range(9):
        optimizer.zero_grad()
        model(torch.randn(8, 4) * (step != 3)).square().mean().sqrt().backward()
        optimizer.step()
finally:
    print("finite:", model.weight.isfinite().all().item())
