"""Every micro-batch clears what the last one left."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(24):
    optimizer.zero_grad()  # expect: 3 of the 4 backward passes
    model(torch.randn(8, 4)).square().mean().backward()
    if step % 4 == 3:
        optimizer.step()
