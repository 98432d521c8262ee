"""bfloat16 has the range for the default eps."""

import torch
from torch import nn

torch.manual_seed(0)
dtype = torch.bfloat16
model = nn.Linear(4, 1).to(dtype)
optimizer = torch.optim.Adam(model.parameters(), eps=1e-8)
for step in range(9):
    loss = 1e-3 * model(torch.randn(8, 4, dtype=dtype)).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
