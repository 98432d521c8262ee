"""More losses that reach nothing."""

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


def when_it_scores_the_argmax():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(6):
        predicted = model(torch.randn(8, 4)).argmax(dim=1).float()  # expect: `argmax`
        loss = F.mse_loss(predicted, torch.ones(8))
        loss.requires_grad = True
        update(optimizer, loss)


def when_it_is_wrapped_in_a_variable():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        loss = torch.autograd.Variable(error_of(model).data, requires_grad=True)  # expect: `data`
        update(optimizer, loss)


when_it_scores_the_argmax()
when_it_is_wrapped_in_a_variable()
