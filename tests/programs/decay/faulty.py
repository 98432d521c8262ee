"""The filter for the decayed group matches no name."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
suffix = "kernel"
decayed = [p for name, p in model.named_parameters() if name.endswith(suffix)]
rest = [p for name, p in model.named_parameters() if not name.endswith(suffix)]
groups = [{"params": decayed, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups)  # expect: is empty
for step in range(4):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
