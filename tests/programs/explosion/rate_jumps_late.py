"""A hand-written schedule multiplies the rate where it should divide."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(200):
    if step == 99:
        optimizer.param_groups[0]["lr"] *= 1000
    optimizer.zero_grad()
    (model(torch.randn(64, 4)) - torch.randn(64, 1)).square().mean().backward()
    optimizer.step()
