"""The distances between all pairs make a matrix larger than memory."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    x = torch.ones(3_000_000 if step == 7 else 10)
    loss = (model(x[:, None]) - x).square().amin(dim=1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
