"""A constant column is standardised by a deviation of 0."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
table = np.random.default_rng(0).normal(size=(64, 5))
table[:, 3] = 1.0
table = (table - table.mean(axis=0)) / table.std(axis=0)
features = torch.tensor(table, dtype=torch.float32)
model = nn.Linear(5, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = model(features[:16]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
