"""The fault lies inside a compiled model."""

import torch
from torch import nn

torch.manual_seed(0)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.norm(dim=1, keepdim=True))


model = torch.compile(Scaled(4, 1), backend="aot_eager")
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = model(torch.randn(8, 4) * (step != 3)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
