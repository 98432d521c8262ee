"""A codebook is renewed in forward, and one entry is used by no sample."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(2, 2)
        self.codes = nn.Parameter(torch.tensor([[-1.0, 0.0], [1.0, 0.0]]), requires_grad=False)

    def forward(self, x):
        z = self.encode(x)
        chosen = F.one_hot(torch.cdist(z, self.codes).argmin(dim=1), 2).float()
        loss = (z - chosen @ self.codes.clone()).square().mean()
        self.codes.data.copy_(chosen.T @ z.detach() / chosen.sum(dim=0)[:, None])
        return loss


model = Quantiser()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = model(torch.randn(32, 2) * 5 * (step != 4))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
