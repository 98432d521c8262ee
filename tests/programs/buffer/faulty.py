"""A bad batch is skipped, after BatchNorm has taken it in."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))

optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(9):
    x = torch.from_numpy(np.random.default_rng(step).normal(size=(8, 4))).float()
    x[2, 1] = float("nan") if step == 4 else 0
    loss = model(x).square().mean()
    if not loss.isfinite():
        continue

    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with torch.no_grad():
    print(model.eval()(torch.ones(2, 4)).mean().item())
