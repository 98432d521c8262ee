"""A class with no samples gets a weight of 1 / 0."""

import torch
from torch import nn

torch.manual_seed(0)
counts = torch.bincount(torch.randint(2, (50,)), minlength=3)
criterion = nn.CrossEntropyLoss(weight=1.0 / counts, label_smoothing=0.1)
model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = criterion(model(torch.randn(8, 4)), torch.randint(2, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
