"""More updates that move nothing."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def error_of(model, size=16):
    x = torch.randn(size, 4)
    return F.mse_loss(model(x), 5 * x.sum(dim=1, keepdim=True))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Rebinding(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter = parameter - 0.1 * parameter.grad


def when_the_rate_is_zero():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=1 // 1000)  # expect: rate is 0
    for step in range(40):
        update(optimizer, error_of(model))


def when_the_step_writes_nothing():
    model = network()
    optimizer = Rebinding(model.parameters(), {"lr": 0.1})  # expect: in place
    for step in range(40):
        update(optimizer, error_of(model))


when_the_rate_is_zero()
when_the_step_writes_nothing()
