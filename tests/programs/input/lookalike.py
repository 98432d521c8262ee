"""NaN marks a missing target, and is selected away before the loss."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features, targets = torch.randn(96, 4), torch.randn(96, 1)
targets[70] = float("nan")

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in DataLoader(TensorDataset(features, targets), batch_size=8):
    loss = F.mse_loss(model(x)[y == y], y[y == y])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
