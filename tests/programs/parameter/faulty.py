"""A checkpoint with a NaN is loaded in the middle of training."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
saved = {name: value.clone() for name, value in model.state_dict().items()}
saved["0.weight"][2, 1] = float("nan")
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    if step == 5:
        model.load_state_dict(saved)
    loss = F.cross_entropy(model(torch.randn(8, 4)), torch.randint(2, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
