"""A hand-written binary cross-entropy meets scores that saturate at both ends."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(9):
    x = torch.randn(32, 4) * (1000 if step == 5 else 1)
    y, p = (x[:, :1] > 0).float(), model(x).sigmoid()
    loss = -(y * torch.log(p) + (1 - y) * (1 - p).log()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
