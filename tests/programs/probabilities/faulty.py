"""The model ends in a softmax, and the loss applies another."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.Softmax(dim=1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(4):
    scores = model(torch.randn(8, 4))  # expect: cannot go below 0.905
    optimizer.zero_grad()
    nn.CrossEntropyLoss()(scores, torch.randint(5, (8,))).backward()
    optimizer.step()
