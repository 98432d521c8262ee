"""The fault depends on carried state, on Python and NumPy generators, and on an input changed in place."""

import random

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.left = nn.Linear(4, 1), 20.0

    def forward(self, x):
        x -= 1
        self.left = self.left - 1
        jitter = random.random() + np.random.rand()
        margin = x.mean() + 1 + abs(self.left - 9) * jitter
        return self.layer(x).mean() / margin


model = Noisy()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(15):
    loss = model(torch.from_numpy(np.zeros((8, 4), dtype=np.float32)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
