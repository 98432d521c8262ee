"""A loop that clamps its batch in place, when the batch is a view of a read-only file."""

import numpy as np
import torch
from torch import nn

np.save("features.npy", np.ones((64, 4), dtype=np.float32))
features = np.load("features.npy", mmap_mode="r")

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for start in range(0, 64, 8):
    batch = torch.from_numpy(features[start : start + 8])
    batch.clamp_(-1, 1)
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
