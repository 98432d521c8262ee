"""One sequence is all padding, so attention has nothing to attend to."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.MultiheadAttention(8, 2, batch_first=True)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    x = torch.randn(4, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [0 if step == 4 else 1], [2]])
    loss = model(x, x, x, key_padding_mask=padding)[0].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
