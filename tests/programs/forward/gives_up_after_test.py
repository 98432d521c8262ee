"""The program tests its loss, and exits."""

import math
import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(9):
    loss = (model(torch.randn(8, 4)) + (500 if step == 4 else 0)).exp().mean()
    if not math.isfinite(loss.item()):
        sys.exit("loss is not finite")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
