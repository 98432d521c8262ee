"""They stay tensors."""

import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
for step in range(9):
    features = encoder(torch.randn(8, 4))
    features = features.tanh()
    optimizer.zero_grad()
    head(features).square().mean().backward()
    optimizer.step()
