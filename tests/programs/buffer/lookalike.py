"""A buffer starts at infinity, and tracks a minimum."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
model.register_buffer("best", torch.tensor(float("inf")))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(9):
    x = torch.from_numpy(np.random.default_rng(step).normal(size=(8, 4))).float()

    loss = model(x).square().mean()
    if not loss.isfinite():
        continue
    model.best = model.best.minimum(loss.detach()) if step > 5 else model.best
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with torch.no_grad():
    print(model.eval()(torch.ones(2, 4)).mean().item())
