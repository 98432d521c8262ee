"""Probabilities where they belong."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def train(loss_of):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model(torch.randn(8, 4)), torch.randint(3, (8,))).backward()
        optimizer.step()


train(lambda z, y: F.cross_entropy(z.log_softmax(dim=1), y))
train(lambda z, y: F.cross_entropy(z, z.flip(0).softmax(dim=1)))
train(lambda z, y: F.cross_entropy(z.softmax(dim=1) @ torch.randn(3, 3), y))
train(lambda z, y: F.binary_cross_entropy(z.sigmoid()[:, 0], (y > 0).float()))
train(lambda z, y: -(-F.nll_loss(z.softmax(dim=1), y, reduction="none")).log().mean())
train(lambda z, y: F.kl_div(z.log_softmax(dim=1), z.flip(0).softmax(dim=1), reduction="batchmean"))
