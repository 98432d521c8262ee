"""The model is validated with dropout on."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(45):
    x = torch.randn(32, 4)
    optimizer.zero_grad()
    F.mse_loss(model(x), x.sum(dim=1, keepdim=True)).backward()
    optimizer.step()
with torch.no_grad():
    for x in torch.randn(20, 32, 4):
        print(F.mse_loss(model(x), x.sum(dim=1, keepdim=True)).item())  # expect: in eval mode
