"""Pairs that are meant."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def train(loss_of):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model(torch.randn(8, 4)), torch.randn(8)).backward()
        optimizer.step()


train(lambda z, y: F.softplus(z.T - z)[y[:, None] > y].mean())
train(lambda z, y: 2 * (z - y).abs().mean() - (z - z.T).abs().mean())
train(lambda z, y: (z - y).abs().min(dim=1).values.mean())
train(lambda z, y: ((z - y).square() * torch.rand(8, 8)).mean())
train(lambda z, y: F.relu(1 - (z[:4, 0, None] - z[4:, 0])).mean())
train(lambda z, y: (z - torch.linspace(0, 1, 5)).square().mean())
