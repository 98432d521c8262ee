"""More schedules that miss."""

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def set_up(rate=0.1):
    model = nn.Linear(4, 1)
    loader = DataLoader(TensorDataset(torch.randn(48, 4)), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    return model, optimizer, loader


def fit(model, optimizer, loader, epochs=5, each_update=None, each_epoch=None, window=1):
    for epoch in range(epochs):
        for number, (x,) in enumerate(loader, 1):
            model(x).square().mean().backward()
            if number % window == 0:
                optimizer.step()
                optimizer.zero_grad()
                if each_update:
                    each_update()
        if each_epoch:
            each_epoch()


def when_never_stepped():
    model, optimizer, loader = set_up()
    lr_scheduler.StepLR(optimizer, 2)  # expect: never stepped
    fit(model, optimizer, loader)


def when_the_optimizer_is_replaced():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)  # expect: another optimizer
    optimizer = torch.optim.Adam(model.parameters())
    fit(model, optimizer, loader, each_epoch=scheduler.step)


def when_a_decay_is_stepped_per_batch():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.StepLR(optimizer, 2)  # expect: runs out early
    fit(model, optimizer, loader, each_update=scheduler.step)


def when_a_cosine_is_stepped_per_batch():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 5)  # expect: too often
    fit(model, optimizer, loader, each_update=scheduler.step)


def when_one_cycle_is_stepped_per_epoch():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.OneCycleLR(
        optimizer, 0.1, epochs=5, steps_per_epoch=12
    )  # expect: once per epoch
    fit(model, optimizer, loader, each_epoch=scheduler.step)


def when_accumulation_is_forgotten():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.PolynomialLR(optimizer, 60)  # expect: counts batches
    fit(model, optimizer, loader, each_update=scheduler.step, window=4)


def when_the_rate_is_set_as_an_attribute():
    model, loader = nn.Linear(4, 1), set_up()[2]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # expect: `optimizer.lr`
    fit(model, optimizer, loader, each_epoch=lambda: setattr(optimizer, "lr", 0.01))


when_never_stepped()
when_the_optimizer_is_replaced()
when_a_decay_is_stepped_per_batch()
when_a_cosine_is_stepped_per_batch()
when_one_cycle_is_stepped_per_epoch()
when_accumulation_is_forgotten()
when_the_rate_is_set_as_an_attribute()
