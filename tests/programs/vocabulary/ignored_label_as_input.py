"""Labels padded with -100 are fed to the decoder."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.EmbeddingBag(12, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    labels = F.pad(torch.randint(12, (3, 4)), (0, step // 3), value=-100)
    loss = model(labels).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
