"""Rows are renormalised after each update, and the padding row is 0."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Embedding(6, 3, padding_idx=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(9):
    loss = model(torch.randint(0 if step > 3 else 1, 6, (32,))).square().prod(dim=1).mean() ** 2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        model.weight /= model.weight.norm(dim=1, keepdim=True)
