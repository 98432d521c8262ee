"""The same counter; its one infinite result is dropped by the program."""

import torch
from torch import nn

torch.manual_seed(0)
CALLS = []


class Countdown(nn.Linear):
    def forward(self, x):
        CALLS.append(None)
        return super().forward(x) / (len(CALLS) - 6)


model = Countdown(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(9):
    loss = model(torch.randn(8, 4)).square().mean()
    if loss.item() > 1e30:
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(len(CALLS), loss.item())
