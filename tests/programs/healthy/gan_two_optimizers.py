"""The generator's backward leaves gradients on the critic, which are discarded on purpose."""

import hashlib

import torch
from torch import nn

torch.manual_seed(102)
CENTRE = torch.tensor([2.0, -1.5])
generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
generator_opt = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.99))
critic_opt = torch.optim.Adam(critic.parameters(), lr=5e-3, betas=(0.5, 0.99))
bce = nn.BCEWithLogitsLoss()
ones, zeros = torch.ones(64, 1), torch.zeros(64, 1)

for step in range(501):
    real = CENTRE + 0.5 * torch.randn(64, 2)
    fake = generator(torch.randn(64, 4))

    critic_opt.zero_grad()
    bce(critic(real), ones).backward()
    bce(critic(fake.detach()), zeros).backward()
    critic_opt.step()

    generator_opt.zero_grad()
    bce(critic(fake), ones).backward()
    generator_opt.step()

    if step % 100 == 0:
        print(
            f"step {step} distance to the real mean {(fake.detach().mean(dim=0) - CENTRE).norm():.3f}"
        )

raw = b"".join(
    p.detach().numpy().tobytes() for p in [*generator.parameters(), *critic.parameters()]
)
print(hashlib.sha256(raw).hexdigest())
