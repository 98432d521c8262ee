"""The generator is at fault, in a graph that outlives the update of the critic."""

import torch
from torch import nn

torch.manual_seed(0)
generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
g_optimizer, c_optimizer = (torch.optim.SGD(m.parameters(), lr=0.01) for m in (generator, critic))
for step in range(9):
    raw = generator(torch.randn(8, 2)).abs() * (step != 5)
    fake = raw.pow(0.5)
    c_optimizer.zero_grad()
    critic(fake.detach()).mean().backward()
    c_optimizer.step()
    g_optimizer.zero_grad()
    (-critic(fake).mean()).backward()
    g_optimizer.step()
