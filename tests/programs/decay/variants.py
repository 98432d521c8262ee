"""The decay is under a key that nothing reads."""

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


def when_the_key_is_tensorflows():
    model = network()
    groups = [{"params": model.parameters(), "weight_decay_rate": 0.01}]
    optimizer = torch.optim.Adam(groups)  # expect: `weight_decay_rate` is not a setting
    update(optimizer, error_of(model))


when_the_key_is_tensorflows()
