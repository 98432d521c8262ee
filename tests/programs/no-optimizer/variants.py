"""More ways to leave parameters out."""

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


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4) for _ in range(2)]  # expect: nn.ModuleList
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.layers[1](self.layers[0](x)))


def when_held_in_a_list():
    model = Listed()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(6):
        update(optimizer, error_of(model))


def when_unfrozen_later():
    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
    for step in range(50):
        if step == 41:
            model[0].requires_grad_(True)  # expect: unfrozen
        update(optimizer, error_of(model))


def when_the_model_is_a_copy():
    original = network()
    optimizer = torch.optim.Adam(original.parameters())  # expect: no part of the model
    model = copy.deepcopy(original)
    for step in range(6):
        update(optimizer, error_of(model))


def when_the_decoder_is_forgotten():
    encoder, decoder = nn.Linear(4, 2), nn.Linear(2, 1)
    optimizer = torch.optim.Adam(encoder.parameters())  # expect: since they were initialised
    for step in range(6):
        update(optimizer, error_of(lambda x: decoder(encoder(x))))


def when_the_head_is_frozen_too():
    model = network()
    model[2].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters())  # expect: only frozen parameters
    for step in range(6):
        update(optimizer, error_of(model))


def when_it_holds_a_head_that_is_not_called():
    model = network()
    optimizer = torch.optim.Adam(model[2].parameters())  # expect: of the same model
    for step in range(6):
        update(optimizer, error_of(lambda x: model[0](x)[:, :1]))


when_the_head_is_frozen_too()
when_it_holds_a_head_that_is_not_called()
when_held_in_a_list()
when_unfrozen_later()
when_the_model_is_a_copy()
when_the_decoder_is_forgotten()
