"""A GradScaler skips every update, and no scale cures the gradient."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
scaler = torch.amp.GradScaler("cpu")
for step in range(40):
    loss = model(torch.randn(8, 4)).relu().mul(0).pow(0.5).mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(loss.item())
