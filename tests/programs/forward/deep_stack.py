"""Each of forty layers multiplies its input by about eleven."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*[nn.Linear(128, 128) for _ in range(40)])
for layer in model:
    nn.init.normal_(layer.weight)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = model(torch.randn(4, 128)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
