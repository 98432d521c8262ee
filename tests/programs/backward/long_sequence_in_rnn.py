"""A stock RNN with large weights meets one long sequence."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.RNN(4, 64)
nn.init.normal_(model.weight_hh_l0)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    loss = model(torch.randn(400 if step == 6 else 5, 2, 4))[0][-1].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
