"""A zero gradient is divided by its norm between backward and the update."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(9):
    optimizer.zero_grad()
    model(torch.randn(8, 4) * (step != 3)).mean().backward()
    for parameter in model.parameters():
        parameter.grad /= parameter.grad.norm()
    optimizer.step()
