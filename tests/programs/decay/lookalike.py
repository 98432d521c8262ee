"""An empty group without decay, and keys of the program's own."""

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


def with_no_biases_to_exempt():
    model = network()
    groups = [{"params": model.parameters(), "layer_decay": 0.9, "weight_decay_scale": 0.5}]
    optimizer = torch.optim.AdamW([*groups, {"params": [], "weight_decay": 0.0}])
    update(optimizer, error_of(model))


with_no_biases_to_exempt()
