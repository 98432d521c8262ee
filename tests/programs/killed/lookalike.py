"""The program kills a helper of its own."""

import subprocess
import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    x = torch.randn(8, 4)
    if step == 6:
        helper = subprocess.Popen(
            [sys.executable, "-c", "print(flush=True); input()"], stdin=-1, stdout=-1
        )
        helper.stdout.readline()
        helper.kill()
        helper.wait()
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
