"""Weights in bfloat16 swallow small updates."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.Linear(32, 1))
model.bfloat16()  # expect: lost to rounding in bfloat16
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
for step in range(40):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = (model(torch.randn(8, 4)) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
