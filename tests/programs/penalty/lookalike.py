"""Constant terms that are meant to be constant."""

import math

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


def with_a_teachers_entropy():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    teacher = nn.Linear(4, 1).requires_grad_(False)
    for step in range(6):
        x = torch.randn(8, 4)
        wanted, given = teacher(x).softmax(0), model(x).log_softmax(0)
        sharpened = (2 * given).softmax(0).detach()
        entropy = (wanted * wanted.log()).sum() + (sharpened * sharpened.log()).sum()
        update(optimizer, entropy - ((wanted + sharpened) * given).sum() + 0.5 * math.log(step + 2))


def with_a_surrogate():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        surrogate, true = error_of(model), error_of(model)
        print(surrogate.item())
        update(optimizer, surrogate + (true - surrogate).detach())


def with_a_term_switched_off():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        extra = 0
        loss = error_of(model)
        update(optimizer, loss / loss.detach() + 0.1 * extra + 0.0 * model[0].weight.sum())
        print(sum(p.data.norm().item() for p in model.parameters()))


with_a_teachers_entropy()
with_a_surrogate()
with_a_term_switched_off()
