"""More terms that train nothing."""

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


def when_the_iterator_is_used_up():
    model = network()
    weights = model.parameters()
    optimizer = torch.optim.SGD(weights, lr=0.01)
    for step in range(6):
        penalty = sum(weight.abs().sum() for weight in weights)  # expect: always 0
        update(optimizer, error_of(model) + 0.1 * penalty)


def when_summed_as_python_numbers():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        penalty = sum(p.norm().item() for p in model.parameters())  # expect: Python number
        update(optimizer, error_of(model) + 0.1 * penalty)


def when_the_gradient_penalty_has_no_graph():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        x = torch.randn(8, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x)  # expect: create_graph
        update(optimizer, error_of(model) + 10 * (slope.norm(dim=1) - 1).square().mean())


def when_predictions_are_thresholded():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        overlap = (model(torch.randn(8, 4)) > 0).float().mean()  # expect: `gt`
        update(optimizer, error_of(model) + (1 - overlap))


def when_added_after_backward():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        loss = error_of(model)
        optimizer.zero_grad()
        loss.backward()
        loss = loss + 0.1 * model[0].weight.norm()  # expect: without it
        optimizer.step()


def when_the_term_is_detached():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        activity = model[0](torch.randn(8, 4)).abs().mean().detach()  # expect: detaches
        update(optimizer, error_of(model) + activity)


when_the_iterator_is_used_up()
when_summed_as_python_numbers()
when_the_gradient_penalty_has_no_graph()
when_predictions_are_thresholded()
when_added_after_backward()
when_the_term_is_detached()
