"""Updates with no gradient, and gradients with no update, that are meant."""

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


def with_a_schedule_being_plotted():
    optimizer = torch.optim.SGD(network().parameters(), lr=0.1)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for step in range(20):
        optimizer.step()
        scheduler.step()


def with_the_input_being_optimised():
    model, x = network().requires_grad_(False), torch.randn(2, 4, requires_grad=True)
    optimizer = torch.optim.Adam([x])
    for step in range(12):
        update(optimizer, model(x).square().mean())


def with_a_gradient_carried_across_a_detach():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(12):
        optimizer.zero_grad()
        output = model(torch.randn(8, 4))
        cut = output.detach().requires_grad_()
        cut.square().mean().backward()
        output.backward(cut.grad)
        optimizer.step()


with_a_schedule_being_plotted()
with_the_input_being_optimised()
with_a_gradient_carried_across_a_detach()
