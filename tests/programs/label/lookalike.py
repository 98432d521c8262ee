"""The ignore index lies outside the classes."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features, ratings = torch.randn(200, 4), torch.randint(1, 6, (200,))
model = nn.Linear(4, 5)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    picked = torch.randint(200, (8,))
    loss = F.cross_entropy(model(features[picked]), ratings[picked], ignore_index=5)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
