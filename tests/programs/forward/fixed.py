"""The logarithm is taken from the logits."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    x, labels = torch.randn(16, 4) * (2000 if step == 7 else 1), torch.randint(2, (16,))
    scores = model(x).log_softmax(dim=1)
    loss = F.nll_loss(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
