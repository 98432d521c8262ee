"""More losses that get probabilities."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def train(loss_of):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model(torch.randn(8, 4)), torch.randint(3, (8,))).backward()
        optimizer.step()


train(
    lambda z, y: F.binary_cross_entropy_with_logits(z.sigmoid()[:, 0], (y > 0).float())
)  # expect: sigmoid
train(lambda z, y: F.nll_loss(z.softmax(dim=1), y))  # expect: log-probabilities
train(
    lambda z, y: F.cross_entropy((z.softmax(dim=1) + z.flip(0).softmax(dim=1)) / 2, y)
)  # expect: not normalised
train(
    lambda z, y: -torch.distributions.Categorical(logits=z.softmax(dim=1)).log_prob(y).mean()
)  # expect: `softmax`
