"""One of many evaluation batches has no positive, and the sum is printed at the end."""

import torch
from torch import nn

torch.manual_seed(0)
model, total = nn.Linear(4, 1).eval(), 0.0
with torch.no_grad():
    for batch in range(700):
        error = (model(torch.randn(8, 4)) - 1).abs()
        positive = torch.arange(8) < (0 if batch == 20 else 4)
        total += error[positive].mean()
print(f"error {total / 700:.3f}")
