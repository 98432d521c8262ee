"""Parameters that get gradients and are left alone on purpose."""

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


def with_a_trained_backbone():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        update(optimizer, error_of(model))
    model[2] = nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model[2].parameters())
    for step in range(9):
        update(optimizer, error_of(model))


def with_a_teacher_outside_no_grad():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    teacher = network()
    for step in range(9):
        x = torch.randn(8, 4)
        update(optimizer, F.mse_loss(model(x), teacher(x)))


def with_a_multiplier_moved_by_hand():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    multiplier = nn.Parameter(torch.ones(()))
    for step in range(12):
        update(optimizer, multiplier * error_of(model))
        if step % 5 == 4:
            multiplier.data += 1e-4 * multiplier.grad
            multiplier.grad = None


with_a_trained_backbone()
with_a_teacher_outside_no_grad()
with_a_multiplier_moved_by_hand()
