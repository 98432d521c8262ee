"""Whitening differentiates through equal eigenvalues."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 3, bias=False)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    z = model(torch.randn(8, 3) * (step != 2))
    vectors = torch.linalg.eigh(z.T @ z + torch.eye(3)).eigenvectors
    loss = vectors[0].sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
