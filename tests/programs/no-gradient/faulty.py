"""Features pass through NumPy on their way to the head."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
for step in range(9):
    features = encoder(torch.randn(8, 4))
    features = torch.from_numpy(np.tanh(features.detach().numpy()))  # expect: `encoder.weight`
    optimizer.zero_grad()
    head(features).square().mean().backward()
    optimizer.step()
