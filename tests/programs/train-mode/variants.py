"""More evaluations that are not in eval mode."""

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


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5))  # expect: training=self.training


def when_only_the_accuracy_is_computed():
    model, (x, labels) = fit(network()), batch()
    with torch.inference_mode():
        print((model(x).argmax(dim=1) == labels).float().mean())  # expect: the accuracy is


def when_dropout_is_not_told():
    model, (x, labels) = fit(Functional(4, 2)).eval(), batch()
    with torch.no_grad():
        print(F.cross_entropy(model(x), labels))


def when_no_grad_is_missing_too():
    model, (x, labels) = fit(network()), batch()
    print(F.cross_entropy(model(x), labels).item())  # expect: validated in train mode


when_only_the_accuracy_is_computed()
when_dropout_is_not_told()
when_no_grad_is_missing_too()
