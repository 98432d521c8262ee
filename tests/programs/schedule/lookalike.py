"""Schedules in every unit that are stepped in that unit."""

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


def with_a_long_schedule_in_epochs_cut_short():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 200)
    fit(model, optimizer, loader, each_epoch=scheduler.step)


def with_a_warm_up_and_then_a_decay():
    model, optimizer, loader = set_up()
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.01, total_iters=10),
        lr_scheduler.CosineAnnealingLR(optimizer, 50),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, parts, [10])
    fit(model, optimizer, loader, each_update=scheduler.step)


def with_a_warm_up_per_update_and_a_decay_per_epoch():
    model, optimizer, loader = set_up()
    warm_up, decay = (
        lr_scheduler.LinearLR(optimizer, 0.01, total_iters=8),
        lr_scheduler.StepLR(optimizer, 1),
    )
    fit(model, optimizer, loader, epochs=7, each_update=warm_up.step, each_epoch=decay.step)


def with_restarts():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 12)
    fit(model, optimizer, loader, each_update=scheduler.step)


def with_a_plateau_that_never_comes():
    model, optimizer, loader = set_up()
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    fit(model, optimizer, loader, each_epoch=lambda: scheduler.step(model.weight.norm().item()))


def with_a_function_of_the_epoch():
    def factor(epoch):
        print("factor of", epoch)
        return 1 - epoch / 5

    model, optimizer, loader = set_up()
    fit(model, optimizer, loader, each_epoch=lr_scheduler.LambdaLR(optimizer, factor).step)


def with_accumulation():
    model, optimizer, loader = set_up()
    fit(
        model,
        optimizer,
        loader,
        each_update=lr_scheduler.PolynomialLR(optimizer, 15).step,
        window=4,
    )


def with_stages_that_start_late_or_never():
    model, optimizer, loader = set_up()
    late, unused = set_up()[:2], set_up()[1]
    warm_ups = [lr_scheduler.LinearLR(one, 0.01, total_iters=3) for one in (late[1], unused)]
    fit(model, optimizer, loader)
    fit(*late, loader, each_epoch=warm_ups[0].step)


with_stages_that_start_late_or_never()
with_a_long_schedule_in_epochs_cut_short()
with_a_warm_up_and_then_a_decay()
with_a_warm_up_per_update_and_a_decay_per_epoch()
with_restarts()
with_a_plateau_that_never_comes()
with_a_function_of_the_epoch()
with_accumulation()
