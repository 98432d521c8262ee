"""More gradients that are thrown away."""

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


def when_cleared_before_the_update():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        error_of(model).backward()
        optimizer.zero_grad()  # expect: no gradient to use
        optimizer.step()


def when_two_tasks_share_an_update():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        error_of(model).backward()
        model.zero_grad(set_to_none=False)  # expect: 1 of the 2
        error_of(model).abs().backward()
        optimizer.step()


when_cleared_before_the_update()
when_two_tasks_share_an_update()
