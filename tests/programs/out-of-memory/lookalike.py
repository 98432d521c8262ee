"""The program catches a failed allocation, and goes on."""

import mmap
import resource

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []
for step in range(150):
    if step == 1:
        with open("/proc/self/statm") as status:
            limit = int(status.read().split()[0]) * mmap.PAGESIZE + 400 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        torch.empty(2**40)
    except RuntimeError:
        pass
    hidden = model(torch.ones(1024, 4))
    kept.append(hidden.mean().item())
    optimizer.zero_grad()
    hidden.mean().backward()
    optimizer.step()
print(len(kept))
