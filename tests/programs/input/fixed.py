"""The row with the NaN is dropped."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features, targets = torch.randn(96, 4), torch.randn(96, 1)
targets[70] = float("nan")
keep = targets[:, 0].isfinite()
features, targets = features[keep], targets[keep]
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in DataLoader(TensorDataset(features, targets), batch_size=8):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
