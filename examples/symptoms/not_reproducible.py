"""Everything is seeded, and two runs still end with other weights."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
np.random.seed(0)
noise = np.random.default_rng()

readings = np.random.randn(256, 8).astype(np.float32)
targets = torch.from_numpy(readings.sum(axis=1, keepdims=True))
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for step in range(60):
    batch = readings
    if step >= 30:
        batch = readings + 0.5 * noise.standard_normal(readings.shape, dtype=np.float32)
    loss = nn.functional.mse_loss(model(torch.from_numpy(batch)), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
