"""A NaN is cast to an integer, and the symptom is an index error."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Embedding(10, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    x = torch.rand(8) * (step != 4)
    loss = model((9 * x / x.max()).long()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
