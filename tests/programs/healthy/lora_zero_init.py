"""Low-rank adapters whose B starts at zero, so that A has an all-zero gradient on the first step."""

import copy
import hashlib

import torch
from torch import nn


class LowRank(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.lora_B = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x):
        return self.base(x) + x @ self.lora_A.T @ self.lora_B.T


torch.manual_seed(107)
model = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8))
new_domain = copy.deepcopy(model).requires_grad_(False)
new_domain[0].weight += 0.2 * torch.randn(24, 2) @ torch.randn(2, 16)
model[0], model[2] = LowRank(model[0]), LowRank(model[2])
optimizer = torch.optim.AdamW(
    [p for p in model.parameters() if p.requires_grad], lr=1e-2, weight_decay=0.0
)

for step in range(161):
    x = torch.randn(48, 16)
    loss = nn.functional.mse_loss(model(x), new_domain(x))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 40 == 0:
        print(f"step {step} loss {loss.item():.5f}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
