"""Missing targets are masked after the loss, which leaves NaN gradients."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    readings = np.ones((8, 3), dtype=np.float32)
    readings[5, 2] = np.nan if step == 6 else 1.0
    target = torch.from_numpy(readings)
    loss = torch.where(target.isnan(), 0.0, (model(torch.randn(8, 4)) - target) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
