"""The first symptom is the argument check of a distribution."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    mean, variance = model(torch.randn(8, 3) * (30 if step == 3 else 1)).unbind(dim=1)
    spread = (variance + 5).sqrt()
    loss = -torch.distributions.Normal(mean, spread).log_prob(torch.zeros(8)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
