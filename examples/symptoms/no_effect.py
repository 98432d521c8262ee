"""Fine-tuning with two slips: the new head is in no optimizer, and clipping comes too early."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"body": nn.Linear(4, 8), "head": nn.Linear(8, 10)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model.head = nn.Linear(8, 1)
for _ in range(20):
    x = torch.randn(16, 4)
    loss = F.mse_loss(model.head(model.body(x)), 9 + x[:, :1])
    model.zero_grad()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
