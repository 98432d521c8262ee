"""A recurrence without a cell, trained by two optimizers on accumulated batches."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.Parameter(torch.randn(32, 32) * 1.2)
        self.read = nn.Linear(4, 32)

    def forward(self, frames):
        state = torch.zeros(frames.shape[1], 32)
        for frame in frames:
            state = torch.tanh(state @ self.recurrent + self.read(frame))
        return state


torch.manual_seed(0)
encoder, head = Encoder(), nn.Linear(32, 1)
optimizers = [torch.optim.Adam(encoder.parameters()), torch.optim.SGD(head.parameters(), lr=0.01)]
for step in range(8):
    for length in (300 if step == 4 else 3, 3):
        loss = head(encoder(0.1 * torch.randn(length, 8, 4))).square().mean()
        loss.backward()
    nn.utils.clip_grad_norm_([*encoder.parameters(), *head.parameters()], 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
print(loss.item())
