"""A column of predictions meets a row of targets."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(4):
    x = torch.randn(8, 4)
    loss = F.mse_loss(model(x), x.sum(dim=1))  # expect: [8, 1] against [8]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
