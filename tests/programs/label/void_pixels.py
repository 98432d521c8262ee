"""A mask marks void pixels with 255, and the loss is not told."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Conv2d(1, 3, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    mask = torch.randint(3, (2, 4, 4))
    mask[1, 2, 3] = 255 if step == 6 else 0
    loss = nn.CrossEntropyLoss()(model(torch.randn(2, 1, 4, 4)), mask)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
