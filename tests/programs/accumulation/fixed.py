"""Only the update does."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(24):
    model(torch.randn(8, 4)).square().mean().backward()
    if step % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
