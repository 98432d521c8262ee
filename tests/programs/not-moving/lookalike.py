"""Low precision with room to move, a frozen group, and a slow warm-up."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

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


def with_a_large_rate_in_bfloat16():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    scheduler = lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=60)
    for step in range(80):
        update(optimizer, error_of(lambda x: model(x.bfloat16()).float()))
        scheduler.step()


def with_a_group_at_rate_zero():
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    for step in range(40):
        update(optimizer, error_of(model))


def with_the_weights_put_back_after_each_update():
    model = network()
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(40):
        update(optimizer, error_of(model))
        model.load_state_dict(start)


with_the_weights_put_back_after_each_update()
with_a_large_rate_in_bfloat16()
with_a_group_at_rate_zero()
