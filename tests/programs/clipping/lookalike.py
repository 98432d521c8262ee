"""Clipping that is unusual, and does what it says."""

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


def with_each_tensor_and_a_logged_norm():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        error_of(model).backward()
        for parameter in model.parameters():
            nn.utils.clip_grad_norm_(parameter, 0.5, norm_type=1)
        nn.utils.clip_grad_norm_([], 0.5)
        optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), math.inf)


def with_noise_added_for_privacy():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        error_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for parameter in model.parameters():
            parameter.grad += torch.randn_like(parameter)
        optimizer.step()


def with_every_micro_batch_clipped():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(18):
        error_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def with_the_limit_scaled_too():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(error_of(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()


def with_two_models_clipped_in_turn():
    models = [network(), network()]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]
    for step in range(6):
        sum(map(error_of, models)).backward()
        nn.utils.clip_grad_norm_(models[0].parameters(), 1.0)
        for optimizer in optimizers[::-1]:
            optimizer.step()
            optimizer.zero_grad()


with_each_tensor_and_a_logged_norm()
with_noise_added_for_privacy()
with_every_micro_batch_clipped()
with_the_limit_scaled_too()
with_two_models_clipped_in_turn()
