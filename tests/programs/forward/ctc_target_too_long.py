"""One transcript is longer than its audio."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 5)
criterion = nn.CTCLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    scores = model(torch.randn(6, 2, 4)).log_softmax(dim=2)
    text = torch.tensor([[1, 2, 3, 4], [4, 3, 2, 1]])
    loss = criterion(scores, text, [6, 3 if step == 5 else 6], [4, 4])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
