"""A distance matrix has zeros on its diagonal, inside a checkpoint."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


def spread(points):
    return (points[:, None] - points).square().sum(dim=2).sqrt().mean()


model = nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = checkpoint(spread, model(torch.randn(5, 4)), use_reentrant=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
