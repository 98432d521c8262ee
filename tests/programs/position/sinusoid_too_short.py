"""A table of sinusoids is sliced past its end."""

import torch
from torch import nn

torch.manual_seed(0)


class Encoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(10.0)[:, None].sin())

    def forward(self, x):
        return x + self.table[: x.shape[1]]


model = nn.Sequential(nn.Embedding(9, 4), Encoding())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = model(torch.randint(9, (2, 7 + step))).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
