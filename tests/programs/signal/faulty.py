"""A memory-mapped file is truncated while in use."""

import os

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
np.save("features.npy", np.ones((4096, 16), dtype=np.float32))
features = np.load("features.npy", mmap_mode="c")
model = nn.Linear(16, 1)

optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    if step == 5:
        os.truncate("features.npy", 0)
    loss = model(torch.tensor(features[step * 256 :][:8])).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
