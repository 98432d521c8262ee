"""Eval mode that is meant."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


def batch():
    x = torch.randn(32, 4)
    return x, (x.sum(dim=1) > 0).long()


def fit(model, steps=6):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for step in range(steps):
        x, labels = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return model


def with_the_whole_model_fine_tuned_in_eval_mode():
    fit(fit(network()).eval())


def with_only_batch_norm_fixed():
    model = network()
    model[1].eval()
    fit(model)


def with_nothing_that_depends_on_the_mode():
    model = nn.Linear(4, 2).eval()
    with torch.no_grad():
        model(torch.ones(4))
    fit(model)


def with_the_last_epochs_in_eval_mode():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(4):
        model.train(epoch < 2)
        for step in range(5):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            model(torch.randn(8, 4))


with_the_whole_model_fine_tuned_in_eval_mode()
with_only_batch_norm_fixed()
with_nothing_that_depends_on_the_mode()
with_the_last_epochs_in_eval_mode()
