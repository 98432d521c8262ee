"""It is replaced before."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 9))
model[1] = nn.Linear(8, 2)
optimizer = torch.optim.Adam(model.parameters())
for step in range(9):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
