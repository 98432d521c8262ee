"""More accidental matrices."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def train(loss_of):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model(torch.randn(8, 4)), torch.randn(8)).backward()
        optimizer.step()


train(lambda z, y: (z - y).abs().mean())  # expect: [8, 8]
train(lambda z, y: -(z.sigmoid().log().squeeze(1) * y[:, None]).mean())  # expect: `mul`
train(lambda z, y: F.smooth_l1_loss(z, y + 0.9 * z.detach()))  # expect: `add`
train(
    lambda z, y: (z.view(8, 1, 1, 1).expand(8, 1, 3, 3) - torch.ones(8, 3, 3)).square().mean()
)  # expect: [8, 8, 3, 3]
