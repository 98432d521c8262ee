"""More ways in which clipping misses."""

import copy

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


def when_after_the_update():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        update(optimizer, error_of(model))
        nn.utils.clip_grad_value_(model.parameters(), 0.1)  # expect: only after the update


def when_the_generator_is_kept():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    parameters = model.parameters()
    for step in range(6):
        optimizer.zero_grad()
        error_of(model).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)  # expect: `parameters` is a one-shot iterator
        optimizer.step()


def when_still_scaled():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(error_of(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # expect: unscale_
        scaler.step(optimizer)
        scaler.update()


def when_a_second_loss_follows():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        error_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # expect: grow again
        error_of(model).backward()
        optimizer.step()


def when_it_is_the_target_network():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    target = copy.deepcopy(model)
    for step in range(6):
        optimizer.zero_grad()
        error_of(model).backward()
        nn.utils.clip_grad_norm_(target.parameters(), 1.0)  # expect: other parameters
        optimizer.step()


def when_out_of_place():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        error_of(model).backward()
        for parameter in model.parameters():
            parameter.grad.data.clamp(-0.1, 0.1)  # expect: thrown away
        optimizer.step()


def when_averaged_afterwards():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        for micro_batch in range(4):
            error_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # expect: at 0.25, not at 1
        for parameter in model.parameters():
            parameter.grad /= 4
        optimizer.step()


when_after_the_update()
when_the_generator_is_kept()
when_still_scaled()
when_a_second_loss_follows()
when_it_is_the_target_network()
when_out_of_place()
when_averaged_afterwards()
