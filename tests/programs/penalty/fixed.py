"""It is computed from the parameters."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(9):
    penalty = sum(p.square().sum() for p in model.parameters())
    loss = model(torch.randn(8, 4)).square().mean() + 0.1 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
