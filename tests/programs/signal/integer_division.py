"""The most negative integer is divided by -1."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    hashes = torch.tensor([-(2**63) if step == 2 else 5])
    loss = (
        model(torch.ones(4)) * torch.div(hashes, torch.tensor([-1]), rounding_mode="trunc").sign()
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
