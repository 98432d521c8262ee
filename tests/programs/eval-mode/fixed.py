"""Each epoch begins with `train()`."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    model.train()
    for step in range(23):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        print(model(torch.ones(4)).item())
