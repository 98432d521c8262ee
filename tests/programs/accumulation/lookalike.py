"""Gradients that are used, and then cleared."""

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


def with_an_attack():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        x = torch.randn(8, 4, requires_grad=True)
        model(x).square().mean().backward()
        update(optimizer, model(x.detach() + 0.1 * x.grad.sign()).square().mean())


def with_sharpness_awareness():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        error_of(model).backward()
        with torch.no_grad():
            moves = [0.001 * parameter.grad for parameter in model.parameters()]
            for parameter, move in zip(model.parameters(), moves):
                parameter += move
        update(optimizer, error_of(model))


def with_task_gradients_combined_by_hand():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        kept = []
        for task in range(2):
            optimizer.zero_grad()
            error_of(model).backward()
            kept.append([parameter.grad.clone() for parameter in model.parameters()])
        for parameter, *parts in zip(model.parameters(), *kept):
            parameter.grad = sum(parts)
        optimizer.step()


def with_both_players_stepped_last():
    generator, critic = nn.Linear(4, 4), network()
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    for step in range(6):
        fake = generator(torch.randn(8, 4))
        optimizers[0].zero_grad()
        critic(fake).mean().backward()
        optimizers[1].zero_grad()
        (-critic(fake.detach()).mean()).backward()
        for optimizer in optimizers:
            optimizer.step()


with_an_attack()
with_sharpness_awareness()
with_task_gradients_combined_by_hand()
with_both_players_stepped_last()
