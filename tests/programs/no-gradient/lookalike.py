"""Parts that get no gradient on purpose, or not yet."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Pair(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.encoder, self.head, self.between = nn.Linear(4, 8), nn.Linear(8, 1), between

    def forward(self, x):
        return self.head(self.between(self.encoder, x))


def fit(model, parameters=None, steps=12):
    optimizer = torch.optim.Adam(parameters or model.parameters())
    for step in range(steps):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        F.mse_loss(model(x), x.sum(dim=1, keepdim=True)).backward()
        optimizer.step()


def with_a_backbone_under_no_grad():
    fit(Pair(torch.no_grad()(lambda encoder, x: encoder(x))))


def with_a_backbone_that_joins_later():
    calls = itertools.count()
    fit(Pair(lambda encoder, x: encoder(x) if next(calls) > 20 else encoder(x).detach()), steps=25)


def with_a_straight_through_estimator():
    def between(encoder, x):
        z = encoder(x)
        return z + (z.round() - z).detach()

    fit(Pair(between))


def with_an_average_that_the_program_moves():
    def between(encoder, x):
        encoder.weight.data.mul_(0.99)
        encoder.bias.data.mul_(0.99)
        return encoder(x).detach()

    fit(Pair(between))


def with_an_unused_layer():
    fit(Pair(lambda encoder, x: x.repeat(1, 2)))


with_a_backbone_under_no_grad()
with_a_backbone_that_joins_later()
with_a_straight_through_estimator()
with_an_average_that_the_program_moves()
with_an_unused_layer()
