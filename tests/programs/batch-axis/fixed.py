"""It is told."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.GRU(3, 8, batch_first=True)
head = nn.Linear(8, 2)
optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()])
for step in range(4):
    states, _ = model(torch.randn(12, 5, 3))
    optimizer.zero_grad()
    F.cross_entropy(head(states[:, -1]), torch.randint(2, (12,))).backward()
    optimizer.step()
