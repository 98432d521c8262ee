"""One negative income goes through a logarithm long before it is drawn."""

import torch
from torch import nn

torch.manual_seed(0)
income = torch.rand(200, 3) + 1
income[133, 1] = -2.0
features = income.log()
model = nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(20):
    picked = torch.arange(10) + 10 * step
    loss = model(features[picked]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
