"""A module keeps its KL term in an attribute, and its sigma can be negative."""

import torch
from torch import nn

torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x):
        mu, sigma = self.mean(x), 3 + self.spread(x)
        self.kl = (sigma**2 + mu**2 - torch.log(sigma)).sqrt().mean()
        return mu + sigma * torch.randn_like(mu)


model = Encoder()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    x = torch.randn(8, 6) * (20 if step == 5 else 1)
    loss = model(x).square().mean() + model.kl
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
