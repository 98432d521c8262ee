"""`norm` at 0 has a finite gradient in PyTorch."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(2, 1, bias=False)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    cosine = (model(torch.randn(8, 2)) + (100 if step == 5 else 0)).tanh()
    angle = (cosine - 1).norm(dim=1)
    loss = angle.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
