"""Layouts that are right, and mixing that is meant."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, pool, **settings):
        super().__init__()
        self.rnn = nn.GRU(3, 4, bidirectional=True, **settings)
        self.norm, self.head, self.pool = nn.BatchNorm1d(8), nn.Linear(8, 2), pool

    def forward(self, x):
        return self.head(self.norm(self.pool(*self.rnn(x))))


def train(model, shape=(12, 5, 3), labels=12):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(shape)), torch.randint(2, (labels,))).backward()
        optimizer.step()


train(Model(lambda states, last: last.transpose(0, 1).reshape(12, 8), batch_first=True))
train(Model(lambda states, last: states.mean(dim=1) - states.mean(dim=(0, 1)), batch_first=True))
train(Model(lambda states, last: (states * states.softmax(dim=0)).sum(dim=0)), shape=(5, 12, 3))
train(Model(lambda states, last: states[-1]), shape=(12, 12, 3))
train(Model(lambda states, last: states.flatten(0, 1)), shape=(12, 5, 3), labels=60)
train(Model(lambda states, last: states[:, 0]), shape=(12, 1, 3))
