"""Gradients that are cleared or replaced without `zero_grad`."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def error_of(model, size=16):
    x = torch.randn(size, 4)
    return F.mse_loss(model(x), 5 * x.sum(dim=1, keepdim=True))


def with_none_assigned():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        for parameter in model.parameters():
            parameter.grad = None
        error_of(model).backward()
        optimizer.step()


def with_momentum_kept_in_the_gradient():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        error_of(model).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad *= 0.5


def with_gradients_assigned():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        gradients = torch.autograd.grad(error_of(model), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter.grad = gradient
        optimizer.step()


with_none_assigned()
with_momentum_kept_in_the_gradient()
with_gradients_assigned()
