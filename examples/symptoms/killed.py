"""A loop that gets SIGKILL. It sends the signal itself, in place of a job scheduler."""

import os
import signal

import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(100):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    if step == 20:
        os.kill(os.getpid(), signal.SIGKILL)
