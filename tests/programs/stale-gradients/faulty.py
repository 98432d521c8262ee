"""`zero_grad` is outside the loop."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
optimizer.zero_grad()
for step in range(9):
    model(torch.randn(8, 4)).square().mean().backward()  # expect: never cleared
    optimizer.step()
