"""A mask is applied by multiplying with -inf."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
hidden = torch.ones(4, 4).triu(1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = (model(torch.randn(4, 4)) + hidden * float("-inf")).softmax(dim=1)[:, 0].sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
