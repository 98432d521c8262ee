"""An embedding that is trained on the distances of pairs. At step 7, one pair is the same twice."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    left, right = torch.randn(16, 4), torch.randn(16, 4)
    if step == 7:
        right[3] = left[3]
    distance = (model(left) - model(right)).square().sum(dim=1).sqrt()
    loss = distance.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
