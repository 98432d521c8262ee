"""Only some gradients are cleared, or the update is written by hand."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def error_of(model, size=16):
    x = torch.randn(size, 4)
    return F.mse_loss(model(x), 5 * x.sum(dim=1, keepdim=True))


def when_the_model_is_cleared_and_not_the_temperature():
    model, temperature = network(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    for step in range(6):
        model.zero_grad()
        (error_of(model) / temperature).backward()  # expect: `temperature`
        optimizer.step()


def when_the_update_is_written_by_hand():
    model = network()
    for step in range(6):
        error_of(model).backward()  # expect: all parameters
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 1e-3 * parameter.grad


when_the_model_is_cleared_and_not_the_temperature()
when_the_update_is_written_by_hand()
